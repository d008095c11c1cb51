#include "ranks.h"

static char buffer[8 * (LONG * sizeof(int) + MPI_BSEND_OVERHEAD)];
static int data[LONG];

static void send_and_overwrite(int length, int tag, int key) {
    MPI_Request request;
    MPI_Bsend(compose(data, length, rank, key), length, MPI_INT, right, tag, WORLD);
    MPI_Ibsend(compose(data, length, rank, key + 1), length, MPI_INT, right, tag, WORLD, &request);
    await(&request);
    memset(data, 0, sizeof data);
}

static void receive_both(int length, int tag, int key) {
    expect(length, left, tag, key);
    expect(length, left, tag, key + 1);
}

static void leave(void) { send_and_overwrite(LONG, 1, stage); }

static void exchange(void) {
    int length = lengths[rounds % COUNT(lengths)];
    send_and_overwrite(length, 2, rounds);
    dawdle();
    receive_both(length, 2, rounds);
}

static void collect(void) {
    receive_both(LONG, 1, left_in);
    void *address;
    int size;
    MPI_Buffer_detach(&address, &size);
    CHECK(address == buffer && size == sizeof buffer);
    MPI_Buffer_attach(buffer, sizeof buffer);
}

int main(void) {
    begin();
    MPI_Buffer_attach(buffer, sizeof buffer);
    run_stages(leave, exchange, collect);
    return end();
}
