/* Single pages with holes between them, and pages at low and round addresses that a restorer might want for itself. */
#include "stages.h"

enum { PIECES = 3000 };

int main(void) {
    char *fixed[] = {(char *)0x10000, (char *)0x400000, (char *)(1L << 32), (char *)(1L << 40), (char *)(1L << 46)};
    for (int i = 0; i < COUNT(fixed); i++) {
        CHECK(mmap(fixed[i], PAGE, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == fixed[i]);
        fill(fixed[i], PAGE, i);
    }
    char(*pieces)[2][PAGE] = (void *)map(PIECES * sizeof *pieces, READ_WRITE, MAP_PRIVATE, -1);
    for (int i = 0; i < PIECES; i++) {
        fill(pieces[i][0], PAGE, i);
        OK(munmap(pieces[i][1], PAGE));
    }
    while (next_stage()) {
        for (int i = 0; i < COUNT(fixed); i++)
            CHECK(holds(fixed[i], PAGE, i));
        for (int i = 0; i < PIECES; i++)
            CHECK(holds(pieces[i][0], PAGE, i));
        FAILS(msync(pieces[PIECES / 2][1], PAGE, MS_ASYNC), ENOMEM);
    }
    return passed();
}
