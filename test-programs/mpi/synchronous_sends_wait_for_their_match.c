#include "ranks.h"

static int pending[COUNT(lengths)][LONG];
static MPI_Request sends[COUNT(lengths)];

static void leave(void) {
    for (int i = 0; i < COUNT(lengths); i++)
        MPI_Issend(compose(pending[i], lengths[i], rank, stage), lengths[i], MPI_INT, right, i, WORLD, &sends[i]);
}

static void still_incomplete(void) {
    for (int i = 0; i < COUNT(lengths); i++) {
        /* A probe is no match. */
        MPI_Probe(left, i, WORLD, MPI_STATUS_IGNORE);
        CHECK(!completes(&sends[i]));
    }
    pass_along();
}

static void collect(void) {
    for (int i = 0; i < COUNT(lengths); i++) {
        CHECK(!completes(&sends[i]));
        MPI_Barrier(WORLD);
        expect(lengths[i], left, i, left_in);
        await(&sends[i]);
    }
}

int main(void) {
    begin();
    run_stages(leave, still_incomplete, collect);
    return end();
}
