#include "ranks.h"

static MPI_Request current;

#define COLLECTIVE(unused, name, ...) (MPI_##name(__VA_ARGS__, &current), dawdle(), await(&current))
#include "collectives.h"

static int sums[LONG], news[LONG];
/* Open MPI confuses a duplication with collectives that are started beside it on the same communicator. */
static MPI_Comm original, copy;
static MPI_Request pending[4];

static void leave(void) {
    MPI_Iallreduce(MPI_IN_PLACE, compose(sums, LONG, rank, stage), LONG, MPI_INT, MPI_SUM, WORLD, &pending[0]);
    MPI_Ibcast(compose(news, LONG, rank, stage), LONG, MPI_INT, 1, WORLD, &pending[1]);
    MPI_Ibarrier(WORLD, &pending[2]);
    MPI_Comm_idup(original, &copy, &pending[3]);
}

static void collect(void) {
    for (int i = COUNT(pending) - 1; i >= 0; i--)
        await(&pending[i]);
    for (int i = 0; i < LONG; i++)
        CHECK(sums[i] == sum_of_values(ranks, left_in, i));
    CHECK(reads(news, LONG, 1, left_in) && rank_in(copy) == rank);
    MPI_Barrier(copy);
    MPI_Comm_free(&copy);
}

int main(void) {
    begin();
    MPI_Comm_dup(WORLD, &original);
    run_stages(leave, every_collective, collect);
    return end();
}
