/* Each stage waits deeper in the main stack than it has ever been. */
#include "stages.h"

__attribute__((noinline)) static void descend(int depth) {
    char frame[16 << 10];
    fill(frame, sizeof frame, depth);
    __asm__ volatile("" : : "r"(frame) : "memory");
    if (depth % 64 || next_stage())
        descend(depth + 1);
    CHECK(holds(frame, sizeof frame, depth));
}

int main(void) {
    descend(0);
    return passed();
}
