/* Workers read a table that they have had since the fork, and each changes a part of its own copy. */
#include "stages.h"

enum { WORKERS = 3, PARTS = 16 };
#define PART (2 * MIB)
static char *table;
static int own_part;

static bool is_exclusive(char *page) {
    uint64_t entry;
    int fd = OK(open("/proc/self/pagemap", O_RDONLY));
    CHECK(pread(fd, &entry, sizeof entry, (uintptr_t)page / PAGE * sizeof entry) == sizeof entry);
    close(fd);
    return entry >> 56 & 1;
}

/* The first process has part 0. The last page of a part that is changed holds zeros. */
static void change_and_check(void) {
    for (int part = 0; part < PARTS; part++) {
        char *start = table + part * PART;
        if (part == own_part && stage > 1)
            CHECK(holds(start, PART - PAGE, 100 * stage - 100 + part) && all_zero(start + PART - PAGE, PAGE));
        else
            CHECK(holds(start, PART, part));
    }
    fill(table + own_part * PART, PART - PAGE, 100 * stage + own_part);
    memset(table + own_part * PART + PART - PAGE, 0, PAGE);
    CHECK(!is_exclusive(table + 10 * PART));
}

static void work(void) {
    while (next_step())
        change_and_check();
}

int main(void) {
    struct worker workers[WORKERS];
    table = map(PARTS * PART, READ_WRITE, MAP_PRIVATE, -1);
    for (int part = 0; part < PARTS; part++)
        fill(table + part * PART, PART, part);
    for (own_part = WORKERS; own_part > 0; own_part--)
        workers[own_part - 1] = hire(work);
    while (next_stage()) {
        for (int i = 0; i < WORKERS; i++)
            step(workers[i]);
        change_and_check();
    }
    for (int i = 0; i < WORKERS; i++)
        dismiss(workers[i]);
    /* Nothing of ckpt's holds on to the pages. */
    UNTIL(is_exclusive(table + 10 * PART));
    return passed();
}
