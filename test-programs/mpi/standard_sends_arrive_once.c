#include "ranks.h"

static int pending[COUNT(lengths)][LONG], posted[LONG], data[LONG];
static MPI_Request sends[COUNT(lengths)], receive;

static void leave(void) {
    for (int i = 0; i < COUNT(lengths); i++)
        MPI_Isend(compose(pending[i], lengths[i], rank, stage), lengths[i], MPI_INT, right, i, WORLD, &sends[i]);
    MPI_Send(NULL, 0, MPI_INT, right, 10, WORLD);
    MPI_Send(compose(data, SHORT, rank, stage), SHORT, MPI_INT, rank ^ 1, 11, WORLD);
    MPI_Irecv(posted, LONG, MPI_INT, left, 12, WORLD, &receive);
}

static void exchange(void) {
    int length = lengths[rounds % COUNT(lengths)];
    for (int turn = 0; turn < 2; turn++) {
        dawdle();
        if (turn == rank % 2)
            MPI_Send(compose(data, length, rank, rounds), length, MPI_INT, rank ^ 1, 20, WORLD);
        else
            expect(length, rank ^ 1, 20, rounds);
    }
    MPI_Status status;
    MPI_Sendrecv_replace(compose(data, length, rank, rounds), length, MPI_INT, right, 21, left, 21, WORLD, &status);
    CHECK(describes(&status, left, 21, length) && reads(data, length, left, rounds));
    MPI_Sendrecv(data, 1, MPI_INT, MPI_PROC_NULL, 0, data + 1, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, &status);
    CHECK(describes(&status, MPI_PROC_NULL, MPI_ANY_TAG, 0));
}

static void collect(void) {
    for (int i = COUNT(lengths) - 1; i >= 0; i--)
        expect(lengths[i], left, i, left_in);
    expect(0, left, 10, left_in);
    expect(SHORT, rank ^ 1, 11, left_in);
    MPI_Send(compose(data, LONG, rank, stage), LONG, MPI_INT, right, 12, WORLD);
    MPI_Waitall(COUNT(sends), sends, MPI_STATUSES_IGNORE);
    await(&receive);
    CHECK(reads(posted, LONG, left, stage));
}

int main(void) {
    begin();
    run_stages(leave, exchange, collect);
    int extra;
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &extra, MPI_STATUS_IGNORE);
    CHECK(!extra);
    return end();
}
