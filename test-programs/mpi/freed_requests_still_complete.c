#include "ranks.h"

static int pending[COUNT(lengths)][LONG], posted[SHORT], data[LONG];

static void send_and_forget(int *from, int length, int tag, int key) {
    MPI_Request request;
    MPI_Isend(compose(from, length, rank, key), length, MPI_INT, right, tag, WORLD, &request);
    MPI_Request_free(&request);
    CHECK(request == MPI_REQUEST_NULL);
}

static void leave(void) {
    for (int i = 0; i < COUNT(lengths); i++)
        send_and_forget(pending[i], lengths[i], i, stage);
    MPI_Request request;
    MPI_Irecv(posted, SHORT, MPI_INT, left, 10, WORLD, &request);
    MPI_Request_free(&request);
}

static void exchange(void) {
    send_and_forget(data, LONG, 20, rounds);
    dawdle();
    expect(LONG, left, 20, rounds);
    MPI_Barrier(WORLD);
}

static void collect(void) {
    for (int i = 0; i < COUNT(lengths); i++)
        expect(lengths[i], left, i, left_in);
    /* The second message cannot overtake the first, so it shows that the freed receive has been matched. */
    for (int key = 0; key < 2; key++)
        MPI_Send(compose(data, SHORT, rank, stage + key), SHORT, MPI_INT, right, 10, WORLD);
    expect(SHORT, left, 10, stage + 1);
    CHECK(reads(posted, SHORT, left, stage));
}

int main(void) {
    begin();
    run_stages(leave, exchange, collect);
    return end();
}
