#include "ranks.h"

enum { CANCELLED_BEFORE, CANCELLED_AFTER, MATCHED, KINDS };

static int slots[KINDS];
static MPI_Request receives[KINDS];

static bool ends_cancelled(MPI_Request *request) {
    MPI_Status status;
    int cancelled;
    MPI_Wait(request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    return cancelled;
}

static void leave(void) {
    for (int kind = 0; kind < KINDS; kind++) {
        slots[kind] = -1;
        MPI_Irecv(&slots[kind], 1, MPI_INT, left, kind, WORLD, &receives[kind]);
    }
    MPI_Cancel(&receives[CANCELLED_BEFORE]);
    MPI_Ssend(&(int){value(rank, stage, 0)}, 1, MPI_INT, right, MATCHED, WORLD);
}

/* Either the cancellation wins or the message does, and the message is never lost. */
static void race(void) {
    int got;
    MPI_Request request;
    MPI_Irecv(&got, 1, MPI_INT, MPI_ANY_SOURCE, 10, WORLD, &request);
    dawdle();
    MPI_Send(&(int){value(rank, rounds, 0)}, 1, MPI_INT, right, 10, WORLD);
    MPI_Cancel(&request);
    if (ends_cancelled(&request))
        expect(1, left, 10, rounds);
    else
        CHECK(got == value(left, rounds, 0));
}

static void collect(void) {
    MPI_Cancel(&receives[CANCELLED_AFTER]);
    MPI_Cancel(&receives[MATCHED]);
    CHECK(!ends_cancelled(&receives[MATCHED]) && slots[MATCHED] == value(left, left_in, 0));
    for (int kind = 0; kind < MATCHED; kind++) {
        CHECK(ends_cancelled(&receives[kind]));
        MPI_Barrier(WORLD);
        MPI_Send(&(int){value(rank, stage, 0)}, 1, MPI_INT, right, kind, WORLD);
        expect(1, left, kind, stage);
        CHECK(slots[kind] == -1);
    }
}

int main(void) {
    begin();
    run_stages(leave, race, collect);
    return end();
}
