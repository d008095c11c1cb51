#include "ranks.h"

static MPI_Win window;
static int *own, *lefts;

static void store_and_load(void) {
    CHECK(rounds == 0 || reads(lefts, LONG, left, rounds - 1));
    MPI_Win_fence(0, window);
    compose(own, LONG, rank, rounds);
    dawdle();
    MPI_Win_fence(0, window);
    CHECK(reads(lefts, LONG, left, rounds));
}

static int *part_of(int owner) {
    MPI_Aint size;
    int unit, *part;
    MPI_Win_shared_query(window, owner, &size, &unit, &part);
    CHECK(size == LONG * sizeof(int) && unit == sizeof(int));
    return part;
}

static void addresses_are_unchanged(void) {
    CHECK(part_of(rank) == own && part_of(left) == lefts && lefts == own + (left - rank) * LONG);
}

int main(void) {
    begin();
    MPI_Win_allocate_shared(LONG * sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &own, &window);
    lefts = part_of(left);
    run_stages(nothing, store_and_load, addresses_are_unchanged);
    MPI_Win_free(&window);
    return end();
}
