#include "ranks.h"

enum { WAITANY, TESTANY, WAITSOME, TESTSOME, TESTALL, GET_STATUS, WAYS };
enum { SIZE = 6 };

struct batch {
    int got[SIZE];
    MPI_Request requests[SIZE];
};
static struct batch pending[WAYS];

static void post(struct batch *batch, int first_tag) {
    for (int i = 0; i < SIZE; i++)
        MPI_Irecv(&batch->got[i], 1, MPI_INT, left, first_tag + i, WORLD, &batch->requests[i]);
}

static void send_from(int first, int first_tag, int key) {
    for (int i = first; i < SIZE; i += 2)
        MPI_Send(&(int){value(rank, key, i)}, 1, MPI_INT, right, first_tag + i, WORLD);
}

/* Returns how many have completed in one call. */
static int complete_some(int way, MPI_Request *requests, int done, int *which, MPI_Status *statuses) {
    int count = 1;
    switch (way) {
    case WAITANY:
        MPI_Waitany(SIZE, requests, which, statuses);
        return 1;
    case TESTANY:
        MPI_Testany(SIZE, requests, which, &count, statuses);
        return count;
    case WAITSOME:
        MPI_Waitsome(SIZE, requests, &count, which, statuses);
        return count;
    case TESTSOME:
        MPI_Testsome(SIZE, requests, &count, which, statuses);
        return count;
    case TESTALL:
        MPI_Testall(SIZE, requests, &count, statuses);
        for (int i = 0; i < SIZE; i++)
            which[i] = i;
        return count * SIZE;
    default:
        MPI_Request_get_status(requests[*which = done], &count, statuses);
        CHECK(!count || completes(&requests[done]));
        return count;
    }
}

static void complete(int way, struct batch *batch, int first_tag, int key) {
    int which[SIZE], seen = 0, index;
    MPI_Status statuses[SIZE];
    for (int done = 0; done < SIZE;) {
        int count = complete_some(way, batch->requests, done, which, statuses);
        for (int i = 0; i < count; i++, done++) {
            CHECK(describes(&statuses[i], left, first_tag + which[i], 1));
            seen |= 1 << which[i];
        }
    }
    MPI_Waitany(SIZE, batch->requests, &index, MPI_STATUS_IGNORE);
    CHECK(index == MPI_UNDEFINED && seen == (1 << SIZE) - 1 && reads(batch->got, SIZE, left, key));
}

static void leave(void) {
    for (int way = 0; way < WAYS; way++) {
        post(&pending[way], way * SIZE);
        send_from(1, way * SIZE, stage);
    }
}

static void exchange(void) {
    struct batch batch;
    post(&batch, 100);
    send_from(1, 100, rounds);
    dawdle();
    send_from(0, 100, rounds);
    complete(rounds % WAYS, &batch, 100, rounds);
}

static void collect(void) {
    for (int way = 0; way < WAYS; way++) {
        send_from(0, way * SIZE, left_in);
        complete(way, &pending[way], way * SIZE, left_in);
    }
}

int main(void) {
    begin();
    run_stages(leave, exchange, collect);
    return end();
}
