#include "ranks.h"

enum { PARTITIONS = 4, EACH = LONG / PARTITIONS };

static int sent[LONG], got[LONG];
static MPI_Request ends[2];

static void pass_in_parts(void) {
    MPI_Startall(2, ends);
    compose(sent, LONG, rank, rounds);
    MPI_Pready(0, ends[0]);
    dawdle();
    MPI_Pready_range(1, 2, ends[0]);
    MPI_Pready_list(1, (int[]){3}, ends[0]);
    dawdle();
    for (int arrived = false; !arrived;)
        MPI_Parrived(ends[1], PARTITIONS - 1, &arrived);
    await(&ends[0]);
    await(&ends[1]);
    CHECK(reads(got, LONG, left, rounds));
}

int main(void) {
    begin();
    MPI_Psend_init(sent, PARTITIONS, EACH, MPI_INT, right, 0, WORLD, MPI_INFO_NULL, &ends[0]);
    MPI_Precv_init(got, PARTITIONS, EACH, MPI_INT, left, 0, WORLD, MPI_INFO_NULL, &ends[1]);
    run_rounds(pass_in_parts);
    MPI_Request_free(&ends[0]);
    MPI_Request_free(&ends[1]);
    return end();
}
