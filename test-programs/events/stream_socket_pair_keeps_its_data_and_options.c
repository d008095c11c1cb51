/* Data waits in both directions, partly read. Another pair has the largest buffer that it can, and is full. */
#include "stages.h"

static int option(int fd, int name) {
    int value;
    OK(getsockopt(fd, SOL_SOCKET, name, &value, &(socklen_t){sizeof value}));
    return value;
}

int main(void) {
    int pair[2];
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
    OK(setsockopt(pair[0], SOL_SOCKET, SO_SNDBUF, &(int){50000}, sizeof(int)));
    OK(fcntl(pair[1], F_SETFL, O_NONBLOCK));
    int buffer = option(pair[0], SO_SNDBUF);
    put(pair[0], "0123456789");
    put(pair[1], "reply");
    int full[2];
    OK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, full));
    OK(setsockopt(full[0], SOL_SOCKET, SO_SNDBUF, &(int){4 * MIB}, sizeof(int)));
    char *data = map_noise(9 * MIB, 1);
    size_t sent = OK(write(full[0], data, 9 * MIB));
    while (next_stage()) {
        CHECK(yields(pair[1], format("%d", stage - 1)));
        CHECK(option(pair[0], SO_SNDBUF) == buffer && option(pair[0], SO_TYPE) == SOCK_STREAM);
    }
    CHECK(recv(pair[0], (char[8]){0}, 8, MSG_PEEK) == 5 && reads_exactly(pair[0], "reply"));
    CHECK(reads_exactly(pair[1], &"0123456789"[stage]));
    FAILS(read(pair[1], &(char){0}, 1), EAGAIN);
    char *got = malloc(sent);
    read_fully(full[1], got, sent);
    CHECK(!memcmp(got, data, sent) && !readable(full[1]));
    return passed();
}
