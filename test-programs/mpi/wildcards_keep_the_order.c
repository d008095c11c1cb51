#include "ranks.h"

enum { BURST = 9 };

/* Messages wait on one communicator, and receives on another. */
static MPI_Comm unreceived, unsent;
static int posted[BURST];
static MPI_Request receives[BURST];

struct burst {
    int data[BURST][LONG];
    MPI_Request requests[BURST];
};
static struct burst pending, passing;

/* Lengths and tags vary, so that a short message could overtake a long one. */
static int length_of(int number) { return lengths[(number + 2) % COUNT(lengths)]; }
static int tag_of(int number) { return (BURST - number) % 4; }

static void send_burst(struct burst *burst, MPI_Comm comm, int key) {
    for (int i = 0; i < BURST && rank != 0; i++) {
        compose(burst->data[i], length_of(i), rank, key + i);
        MPI_Isend(burst->data[i], length_of(i), MPI_INT, 0, tag_of(i), comm, &burst->requests[i]);
    }
}

static void settle_burst(struct burst *burst, MPI_Comm comm, int key) {
    if (rank != 0) {
        MPI_Waitall(BURST, burst->requests, MPI_STATUSES_IGNORE);
        return;
    }
    int next[ranks];
    memset(next, 0, sizeof next);
    for (int i = 0; i < BURST * (ranks - 1); i++) {
        MPI_Status status;
        MPI_Recv(burst->data[0], LONG, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &status);
        int source = status.MPI_SOURCE, number = next[source]++;
        CHECK(describes(&status, source, tag_of(number), length_of(number)));
        CHECK(reads(burst->data[0], length_of(number), source, key + number));
    }
}

static void leave(void) {
    send_burst(&pending, unreceived, stage);
    for (int i = 0; i < BURST; i++)
        MPI_Irecv(&posted[i], 1, MPI_INT, i % 2 ? left : MPI_ANY_SOURCE, i % 3 ? 7 : MPI_ANY_TAG, unsent, &receives[i]);
}

static void gather_burst(void) {
    send_burst(&passing, WORLD, rounds);
    dawdle();
    settle_burst(&passing, WORLD, rounds);
}

static void collect(void) {
    settle_burst(&pending, unreceived, left_in);
    for (int i = 0; i < BURST; i++)
        MPI_Send(&(int){value(rank, stage, i)}, 1, MPI_INT, right, 7, unsent);
    for (int i = BURST - 1; i >= 0; i--) {
        MPI_Status status;
        MPI_Wait(&receives[i], &status);
        CHECK(describes(&status, left, 7, 1));
    }
    CHECK(reads(posted, BURST, left, stage));
}

int main(void) {
    begin();
    MPI_Comm_dup(WORLD, &unreceived);
    MPI_Comm_dup(WORLD, &unsent);
    run_stages(leave, gather_burst, collect);
    return end();
}
