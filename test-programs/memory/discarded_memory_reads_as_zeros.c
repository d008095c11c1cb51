/* Allocators count on MADV_DONTNEED to clear anonymous memory, restored memory included. */
#include "stages.h"

int main(void) {
    char *memory = map_noise(8 * MIB, 1);
    while (next_stage()) {
        OK(madvise(memory + (stage - 1) * MIB, MIB, MADV_DONTNEED));
        CHECK(all_zero(memory, stage * MIB));
    }
    char *original = map_noise(8 * MIB, 1);
    CHECK(all_zero(memory, stage * MIB) && !memcmp(memory + 7 * MIB, original + 7 * MIB, MIB));
    return passed();
}
