/* A lost stage has rewritten the middle of one open file, and cut another short. */
#include "stages.h"

int main(void) {
    char page[PAGE];
    int table = noise_file("table", MIB, 0), shrinking = noise_file("shrinking", 16 * PAGE, 0);
    fill(page, PAGE, 0);
    OK(pwrite(table, page, PAGE, MIB / 2));
    while (next_stage()) {
        CHECK(pread(table, page, PAGE, MIB / 2) == PAGE && holds(page, PAGE, stage - 1));
        fill(page, PAGE, stage);
        OK(pwrite(table, page, PAGE, MIB / 2));

        char rest[16 * PAGE];
        ssize_t length = (17 - stage) * PAGE;
        CHECK(pread(shrinking, rest, sizeof rest, 0) == length && holds(rest, length, 0));
        OK(ftruncate(shrinking, length - PAGE));
    }
    return passed();
}
