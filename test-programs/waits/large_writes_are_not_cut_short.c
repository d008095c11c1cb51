/* Each thread is partway through one call that cannot finish before the last stage. The kernel answers an
 * interruption of such a call with a short count, not by restarting it. */
#include "stages.h"
#include <sys/uio.h>

enum kind { WRITE, WRITEV, SEND, SENDMSG, KINDS };
static const size_t SIZE = 2 * MIB, SIP = 100000;
static int ends[KINDS][2];
static char *data;

static void *write_once(void *argument) {
    enum kind kind = (intptr_t)argument;
    int fd = ends[kind][1];
    struct iovec parts[] = {{data, 1000}, {data, 0}, {data + 1000, 200000}, {data + 201000, SIZE - 201000}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = COUNT(parts)};
    ssize_t written = kind == WRITE    ? write(fd, data, SIZE)
                      : kind == WRITEV ? writev(fd, parts, COUNT(parts))
                      : kind == SEND   ? send(fd, data, SIZE, 0)
                                       : sendmsg(fd, &message, 0);
    CHECK(written == (ssize_t)SIZE);
    CHECK(parts[2].iov_base == data + 1000 && parts[2].iov_len == 200000 && message.msg_iov == parts);
    close(fd);
    return NULL;
}

int main(void) {
    pthread_t threads[KINDS];
    char *got[KINDS];
    size_t taken = 0;
    data = map_noise(SIZE, 1);
    for (int kind = 0; kind < KINDS; kind++) {
        OK(kind < SEND ? pipe(ends[kind]) : socketpair(AF_UNIX, SOCK_STREAM, 0, ends[kind]));
        got[kind] = malloc(SIZE);
        threads[kind] = spawn(write_once, kind);
    }
    for (; let_threads_block(), next_stage(); taken += SIP)
        for (int kind = 0; kind < KINDS; kind++)
            read_fully(ends[kind][0], got[kind] + taken, SIP);
    for (int kind = 0; kind < KINDS; kind++) {
        read_fully(ends[kind][0], got[kind] + taken, SIZE - taken);
        join(threads[kind]);
        CHECK(holds(got[kind], SIZE, 1) && reads_exactly(ends[kind][0], ""));
    }
    return passed();
}
