#include "ranks.h"

/* Each holds all ranks but one, so that no rank sees every collective. */
static MPI_Comm without[3];

static void reduce_in_each(void) {
    for (int absent = 0; absent < ranks; absent++) {
        for (int turn = 0; turn <= absent && rank != absent; turn++) {
            int sum = value(rank, rounds, turn), news = sum;
            dawdle();
            /* A root can leave a broadcast, and run ahead, before the others have entered it. */
            MPI_Bcast(&news, 1, MPI_INT, 0, without[absent]);
            CHECK(news == value(absent == 0, rounds, turn));
            MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, without[absent]);
            CHECK(sum == sum_of_values(ranks, rounds, turn) - value(absent, rounds, turn));
        }
    }
}

int main(void) {
    begin();
    CHECK(ranks == COUNT(without));
    for (int absent = 0; absent < ranks; absent++)
        MPI_Comm_split(WORLD, rank == absent ? MPI_UNDEFINED : 0, rank, &without[absent]);
    run_rounds(reduce_in_each);
    return end();
}
