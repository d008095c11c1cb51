#include "ranks.h"

/* A library that caches what it knows of a buffer must learn that other pages now lie at its address. */
static void send_from_new_pages(void) {
    enum { LENGTH = MIB / sizeof(int) };
    int *sent = mmap(NULL, MIB, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(sent != MAP_FAILED);
    MPI_Request request;
    MPI_Isend(compose(sent, LENGTH, rank, rounds), LENGTH, MPI_INT, right, 0, WORLD, &request);
    expect(LENGTH, left, 0, rounds);
    await(&request);
    OK(munmap(sent, MIB));
}

int main(void) {
    begin();
    run_rounds(send_from_new_pages);
    return end();
}
