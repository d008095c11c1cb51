/* One reservation is writable throughout; the other is opened page by page, as language runtimes do. Two more are
 * each made of allocations that the kernel grants one by one, and would refuse as a whole. */
#include "stages.h"
#include <sys/sysinfo.h>

enum { TOUCHED = 32 };
static const size_t SIZE = MIB * MIB, STRIDE = MIB * MIB / TOUCHED;

/* Gives the end of the whole, after which there is a gap. */
static char *merge_allocations(void) {
    struct sysinfo node;
    OK(sysinfo(&node));
    size_t part = (node.totalram + node.totalswap) / 2 / MIB * MIB;
    char *end = map(3 * part + 2 * PAGE, PROT_NONE, MAP_PRIVATE, -1) + PAGE;
    for (int i = 0; i < 3; i++, end += part)
        CHECK(mmap(end, part, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == end);
    return end;
}

int main(void) {
    char *used = merge_allocations() - PAGE, *unused = merge_allocations() - PAGE;
    fill(used, PAGE, TOUCHED);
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
        CHECK(holds(used, PAGE, TOUCHED) && all_zero(unused, PAGE));
        size_t resident_pages = atol(strchr(read_file("/proc/self/statm"), ' '));
        CHECK(resident_pages * PAGE < 32 * MIB);
    }
    return passed();
}
