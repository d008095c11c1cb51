#include "ranks.h"

/* The first three are matched before the checkpoint, and the others after it. */
enum { EARLY = COUNT(lengths), ALL = 2 * EARLY };

static int pending[ALL][LONG], got[LONG];
static MPI_Request sends[ALL];
static MPI_Message messages[ALL];

static void match(int i) {
    MPI_Status status;
    int found = false;
    if (i % 2)
        MPI_Mprobe(left, i, WORLD, &messages[i], &status);
    else
        while (!found)
            MPI_Improbe(MPI_ANY_SOURCE, i, WORLD, &found, &messages[i], &status);
    CHECK(describes(&status, left, i, lengths[i % EARLY]));
}

static void leave(void) {
    for (int i = 0; i < ALL; i++) {
        int length = lengths[i % EARLY];
        MPI_Isend(compose(pending[i], length, rank, stage + i), length, MPI_INT, right, i, WORLD, &sends[i]);
    }
    for (int i = 0; i < EARLY; i++)
        match(i);
}

static void matched_ones_are_hidden(void) {
    MPI_Status status;
    MPI_Probe(left, MPI_ANY_TAG, WORLD, &status);
    CHECK(status.MPI_TAG == EARLY);
    pass_along();
}

static void collect(void) {
    for (int i = EARLY; i < ALL; i++)
        match(i);
    for (int i = ALL - 1; i >= 0; i--) {
        MPI_Status status;
        MPI_Request request;
        if (i % 2) {
            MPI_Imrecv(got, LONG, MPI_INT, &messages[i], &request);
            MPI_Wait(&request, &status);
        } else {
            MPI_Mrecv(got, LONG, MPI_INT, &messages[i], &status);
        }
        CHECK(messages[i] == MPI_MESSAGE_NULL && describes(&status, left, i, lengths[i % EARLY]));
        CHECK(reads(got, lengths[i % EARLY], left, left_in + i));
    }
    MPI_Waitall(ALL, sends, MPI_STATUSES_IGNORE);
    MPI_Mprobe(MPI_PROC_NULL, 0, WORLD, &messages[0], MPI_STATUS_IGNORE);
    CHECK(messages[0] == MPI_MESSAGE_NO_PROC);
}

int main(void) {
    begin();
    run_stages(leave, matched_ones_are_hidden, collect);
    return end();
}
