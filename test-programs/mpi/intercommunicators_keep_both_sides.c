#include "ranks.h"

/* Rank 0 faces all the others. */
static MPI_Comm bridge, copy, merged;

static int world_rank_of_remote(int remote) { return rank == 0 ? remote + 1 : 0; }
static int remote_count(void) { return rank == 0 ? ranks - 1 : 1; }

static void leave(void) {
    for (int remote = 0; remote < remote_count(); remote++)
        MPI_Send(&(int){value(rank, stage, 0)}, 1, MPI_INT, remote, 1, bridge);
}

static void across(void) {
    MPI_Comm comm = rounds % 2 ? bridge : copy;
    int is_inter, remotes, own = value(rank, rounds, 0), got;
    MPI_Comm_test_inter(comm, &is_inter);
    MPI_Comm_remote_size(comm, &remotes);
    CHECK(is_inter && remotes == remote_count() && size_of(comm) == ranks - remotes);
    MPI_Allreduce(&own, &got, 1, MPI_INT, MPI_SUM, comm);
    CHECK(got == (rank == 0 ? sum_of_values(ranks, rounds, 0) - own : value(0, rounds, 0)));
    dawdle();
    got = own;
    MPI_Bcast(&got, 1, MPI_INT, rank == 0 ? 0 : rank == 1 ? MPI_ROOT : MPI_PROC_NULL, comm);
    CHECK(got == (rank == 0 ? value(1, rounds, 0) : own));
    MPI_Bcast(&own, 1, MPI_INT, ranks - 1, merged);
    CHECK(own == value(0, rounds, 0) && rank_in(merged) == left);
}

static void collect(void) {
    for (int i = 0; i < remote_count(); i++) {
        int got;
        MPI_Status status;
        MPI_Recv(&got, 1, MPI_INT, MPI_ANY_SOURCE, 1, bridge, &status);
        CHECK(got == value(world_rank_of_remote(status.MPI_SOURCE), left_in, 0));
    }
    MPI_Comm_free(&merged);
    MPI_Intercomm_merge(copy, rank == 0, &merged);
}

int main(void) {
    begin();
    MPI_Comm side;
    MPI_Comm_split(WORLD, rank == 0, rank, &side);
    MPI_Intercomm_create(side, 0, WORLD, world_rank_of_remote(0), 42, &bridge);
    MPI_Comm_free(&side);
    MPI_Comm_dup(bridge, &copy);
    MPI_Intercomm_merge(bridge, rank == 0, &merged);
    run_stages(leave, across, collect);
    return end();
}
