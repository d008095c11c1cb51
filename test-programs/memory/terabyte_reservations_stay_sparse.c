/* One reservation is writable throughout; the other is opened page by page, as language runtimes do. */
#include "stages.h"

enum { TOUCHED = 32 };
static const size_t SIZE = MIB * MIB, STRIDE = MIB * MIB / TOUCHED;

int main(void) {
    char *open = map(SIZE, READ_WRITE, MAP_PRIVATE | MAP_NORESERVE, -1);
    char *closed = map(SIZE, PROT_NONE, MAP_PRIVATE | MAP_NORESERVE, -1);
    OK(madvise(open, SIZE, MADV_NOHUGEPAGE));
    for (int i = 0; i < TOUCHED; i++) {
        OK(mprotect(closed + i * STRIDE, PAGE, READ_WRITE));
        fill(closed + i * STRIDE, PAGE, i);
        fill(open + i * STRIDE, PAGE, i);
    }
    while (next_stage()) {
        for (int i = 0; i < TOUCHED; i++) {
            CHECK(holds(open + i * STRIDE, PAGE, i) && holds(closed + i * STRIDE, PAGE, i));
            CHECK(all_zero(open + i * STRIDE + PAGE, PAGE));
        }
        size_t resident_pages = atol(strchr(read_file("/proc/self/statm"), ' '));
        CHECK(resident_pages * PAGE < 32 * MIB);
    }
    return passed();
}
