#include "ranks.h"

static int pending[COUNT(lengths)][LONG];
static MPI_Request sends[COUNT(lengths)];

static void leave(void) {
    for (int i = 0; i < COUNT(lengths); i++)
        MPI_Isend(compose(pending[i], lengths[i], rank, stage), lengths[i], MPI_INT, right, i, WORLD, &sends[i]);
}

static void look(void) {
    MPI_Status status;
    int found, data[MEDIUM];
    for (int i = 0; i < COUNT(lengths); i++) {
        MPI_Probe(MPI_ANY_SOURCE, i, WORLD, &status);
        CHECK(describes(&status, left, i, lengths[i]));
    }
    MPI_Iprobe(left, MPI_ANY_TAG, WORLD, &found, &status);
    CHECK(found && describes(&status, left, 0, SHORT));
    MPI_Iprobe(left, 50, WORLD, &found, &status);
    CHECK(!found);
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_SELF, &found, &status);
    CHECK(!found);

    MPI_Request request;
    int length = 1 + rounds % MEDIUM;
    MPI_Isend(compose(data, length, rank, rounds), length, MPI_INT, right, 10, WORLD, &request);
    MPI_Probe(left, 10, WORLD, &status);
    CHECK(describes(&status, left, 10, length));
    dawdle();
    expect(length, left, 10, rounds);
    await(&request);
}

static void collect(void) {
    look();
    for (int i = 0; i < COUNT(lengths); i++)
        expect(lengths[i], left, i, left_in);
    MPI_Waitall(COUNT(sends), sends, MPI_STATUSES_IGNORE);
}

int main(void) {
    begin();
    run_stages(leave, look, collect);
    return end();
}
