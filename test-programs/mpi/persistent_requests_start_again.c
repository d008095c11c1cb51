#include "ranks.h"

enum { RECEIVE, SEND };

struct channel {
    int tag, length, sent[LONG], got[LONG];
    MPI_Request requests[2];
};

/* At a checkpoint, one is in use, one has only its send active, one only its receive, and one is inactive. */
static struct channel busy, sending, receiving, idle;
static char buffer[2 * (sizeof idle.sent + MPI_BSEND_OVERHEAD)];

static void connect_ring(struct channel *channel, int tag, int length, typeof(MPI_Send_init) *init) {
    channel->tag = tag;
    channel->length = length;
    init(channel->sent, length, MPI_INT, right, tag, WORLD, &channel->requests[SEND]);
    MPI_Recv_init(channel->got, length, MPI_INT, MPI_ANY_SOURCE, tag, WORLD, &channel->requests[RECEIVE]);
}

static void start_send(struct channel *channel, int key) {
    compose(channel->sent, LONG, rank, key);
    MPI_Start(&channel->requests[SEND]);
}

static void complete(struct channel *channel, int key) {
    MPI_Status statuses[2];
    MPI_Waitall(2, channel->requests, statuses);
    CHECK(channel->requests[SEND] != MPI_REQUEST_NULL && channel->requests[RECEIVE] != MPI_REQUEST_NULL);
    CHECK(describes(&statuses[RECEIVE], left, channel->tag, channel->length));
    CHECK(reads(channel->got, channel->length, left, key));
}

static void use(struct channel *channel) {
    compose(channel->sent, LONG, rank, rounds);
    MPI_Startall(2, channel->requests);
    dawdle();
    complete(channel, rounds);
}

static void leave(void) {
    start_send(&sending, stage);
    MPI_Start(&receiving.requests[RECEIVE]);
}

static void exchange(void) {
    use(&busy);
    CHECK(!completes(&sending.requests[SEND]) && !completes(&receiving.requests[RECEIVE]));
    CHECK(completes(&idle.requests[RECEIVE]));
}

static void collect(void) {
    MPI_Start(&sending.requests[RECEIVE]);
    complete(&sending, left_in);
    start_send(&receiving, stage);
    complete(&receiving, stage);
    use(&idle);
}

int main(void) {
    begin();
    MPI_Buffer_attach(buffer, sizeof buffer);
    connect_ring(&busy, 1, LONG, MPI_Send_init);
    connect_ring(&sending, 2, SHORT, MPI_Ssend_init);
    connect_ring(&receiving, 3, LONG, MPI_Rsend_init);
    /* Open MPI sends old data when a long buffered send is started again. */
    connect_ring(&idle, 4, SHORT, MPI_Bsend_init);
    run_stages(leave, exchange, collect);
    MPI_Request_free(&busy.requests[SEND]);
    CHECK(busy.requests[SEND] == MPI_REQUEST_NULL);
    return end();
}
