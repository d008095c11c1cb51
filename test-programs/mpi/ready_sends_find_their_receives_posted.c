#include "ranks.h"

static int posted[COUNT(lengths)][LONG], data[LONG];
static MPI_Request receives[COUNT(lengths)];

static void post(void) {
    for (int i = 0; i < COUNT(lengths); i++)
        MPI_Irecv(posted[i], LONG, MPI_INT, left, i, WORLD, &receives[i]);
}

static void exchange(void) {
    int got[MEDIUM];
    MPI_Request requests[2];
    MPI_Irecv(got, MEDIUM, MPI_INT, left, 10, WORLD, &requests[0]);
    MPI_Barrier(WORLD);
    dawdle();
    MPI_Irsend(compose(data, MEDIUM, rank, rounds), MEDIUM, MPI_INT, right, 10, WORLD, &requests[1]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    CHECK(reads(got, MEDIUM, left, rounds));
}

static void collect(void) {
    for (int i = 0; i < COUNT(lengths); i++) {
        MPI_Status status;
        MPI_Rsend(compose(data, lengths[i], rank, stage), lengths[i], MPI_INT, right, i, WORLD);
        MPI_Wait(&receives[i], &status);
        CHECK(describes(&status, left, i, lengths[i]) && reads(posted[i], lengths[i], left, stage));
    }
}

int main(void) {
    begin();
    run_stages(post, exchange, collect);
    return end();
}
