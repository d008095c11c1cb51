/* table MIB: every rank holds the same incompressible table, and as much again of its own if a second argument follows. */
#include "ranks.h"

static size_t size, own_size;
static char *table, *own;

static void check(void) { CHECK(holds(table, size, -1) && holds(own, own_size, rank)); }

int main(int argc, char **argv) {
    begin();
    size = atol(argv[1]) * MIB, own_size = argc > 2 ? size : 0;
    table = aligned_alloc(MIB, size), own = malloc(own_size + 1);
    fill(table, size, -1);
    fill(own, own_size, rank);
    run_stages(nothing, pass_along, check);
    return end();
}
