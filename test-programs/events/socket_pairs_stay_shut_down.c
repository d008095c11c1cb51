/* One pair is closed in one direction, and others have lost an end, one of them with data that it had not read. All
 * still hold data. */
#include "stages.h"

int main(void) {
    int half[2], widowed[2];
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, half));
    put(half[0], "request");
    OK(shutdown(half[0], SHUT_WR));
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, widowed));
    put(widowed[1], "farewell");
    close(widowed[1]);
    int reset[2], packets[2];
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, reset));
    put(reset[0], "ignored");
    put(reset[1], "farewell");
    close(reset[1]);
    OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, packets));
    put(packets[1], "");
    put(packets[1], "farewell");
    close(packets[1]);
    while (next_stage()) {
        struct pollfd error = {.fd = reset[0]};
        CHECK(poll(&error, 1, 0) == 1 && error.revents & POLLERR);
        FAILS(send(half[0], "x", 1, MSG_NOSIGNAL), EPIPE);
        FAILS(send(widowed[0], "x", 1, MSG_NOSIGNAL), EPIPE);
        put(half[1], "reply");
        CHECK(reads_exactly(half[0], "reply"));
    }
    CHECK(reads_exactly(half[1], "request") && reads_exactly(half[1], ""));
    CHECK(reads_exactly(widowed[0], "farewell") && reads_exactly(widowed[0], ""));
    CHECK(reads_exactly(reset[0], "farewell"));
    FAILS(read(reset[0], &(char){0}, 1), ECONNRESET);
    CHECK(reads_exactly(packets[0], "") && reads_exactly(packets[0], "farewell"));
    return passed();
}
