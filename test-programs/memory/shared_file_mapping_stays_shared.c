/* Two mappings and a descriptor see one file, and each stage finds what the one before it left. */
#include "stages.h"

int main(void) {
    char page[PAGE];
    int fd = noise_file("data", PAGE, 0);
    char *writer = map(PAGE, READ_WRITE, MAP_SHARED, fd), *reader = map(PAGE, PROT_READ, MAP_SHARED, fd);
    while (next_stage()) {
        CHECK(holds(reader, PAGE, stage - 1));
        fill(writer, PAGE, stage);
        CHECK(holds(reader, PAGE, stage));
        CHECK(pread(fd, page, PAGE, 0) == PAGE && holds(page, PAGE, stage));
    }
    OK(mprotect(reader, PAGE, READ_WRITE));
    CHECK(pwrite(fd, "x", 1, 0) == 1 && *writer == 'x');
    return passed();
}
