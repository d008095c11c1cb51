#include "ranks.h"

static int sent[LONG], got[LONG], replaced[LONG];
static MPI_Request pending;

/* The peer supplies the matching halves only in the next stage. */
static void leave(void) {
    compose(sent, LONG, rank, stage);
    MPI_Isendrecv(sent, LONG, MPI_INT, right, 1, got, LONG, MPI_INT, left, 2, WORLD, &pending);
}

static void exchange(void) {
    MPI_Request request;
    compose(replaced, LONG, rank, rounds);
    MPI_Isendrecv_replace(replaced, LONG, MPI_INT, right, 3, left, 3, WORLD, &request);
    dawdle();
    await(&request);
    CHECK(reads(replaced, LONG, left, rounds) && !completes(&pending));
}

static void collect(void) {
    expect(LONG, left, 1, left_in);
    MPI_Send(compose(replaced, LONG, rank, stage), LONG, MPI_INT, right, 2, WORLD);
    await(&pending);
    CHECK(reads(got, LONG, left, stage));
}

int main(void) {
    begin();
    run_stages(leave, exchange, collect);
    return end();
}
