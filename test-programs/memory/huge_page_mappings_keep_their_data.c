/* One mapping is private and one shared. They come from the reserved pool where the machine has one. */
#include "stages.h"

static char *map_huge(int sharing) {
    char *start = mmap(NULL, 4 * MIB, READ_WRITE, sharing | MAP_ANONYMOUS | MAP_HUGETLB, -1, 0);
    if (start == MAP_FAILED) {
        start = map(4 * MIB, READ_WRITE, sharing | MAP_ANONYMOUS, -1);
        madvise(start, 4 * MIB, MADV_HUGEPAGE);
    }
    fill(start, 4 * MIB, 0);
    return start;
}

int main(void) {
    char *own = map_huge(MAP_PRIVATE), *shared = map_huge(MAP_SHARED);
    while (next_stage()) {
        CHECK(holds(own, 4 * MIB, stage - 1) && holds(shared, 4 * MIB, stage - 1));
        fill(own, 4 * MIB, stage);
        CHECK(exit_status(IN_CHILD(fill(shared, 4 * MIB, stage); fill(own, PAGE, 99); _exit(0))) == 0);
    }
    return passed();
}
