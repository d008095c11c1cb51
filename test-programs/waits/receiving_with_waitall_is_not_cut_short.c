/* Each stage sends a little more of what one MSG_WAITALL call is waiting for. */
#include "stages.h"

enum kind { RECV, RECVMSG, KINDS };
enum { SIZE = 8000, PIECE = 1000 };
static int ends[KINDS][2];

static void *receive_once(void *argument) {
    enum kind kind = (intptr_t)argument;
    char got[SIZE];
    struct iovec parts[] = {{got, 1500}, {got + 1500, SIZE - 1500}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = COUNT(parts)};
    int fd = ends[kind][0];
    CHECK((kind == RECV ? recv(fd, got, SIZE, MSG_WAITALL) : recvmsg(fd, &message, MSG_WAITALL)) == SIZE);
    CHECK(holds(got, SIZE, 1));
    return NULL;
}

static void send_more(ssize_t bytes) {
    static char data[SIZE];
    static size_t sent;
    fill(data, SIZE, 1);
    for (int kind = 0; kind < KINDS; kind++)
        CHECK(write(ends[kind][1], data + sent, bytes) == bytes);
    sent += bytes;
}

int main(void) {
    pthread_t threads[KINDS];
    for (int kind = 0; kind < KINDS; kind++) {
        OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends[kind]));
        threads[kind] = spawn(receive_once, kind);
    }
    do {
        send_more(PIECE);
        let_threads_block();
    } while (next_stage());
    send_more(SIZE - (stage + 1) * PIECE);
    for (int kind = 0; kind < KINDS; kind++)
        join(threads[kind]);
    return passed();
}
