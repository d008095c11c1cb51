/* One pair is closed in one direction, and the other has lost an end. Both still hold data. */
#include "stages.h"

int main(void) {
    int half[2], widowed[2];
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, half));
    put(half[0], "request");
    OK(shutdown(half[0], SHUT_WR));
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, widowed));
    put(widowed[1], "farewell");
    close(widowed[1]);
    while (next_stage()) {
        FAILS(send(half[0], "x", 1, MSG_NOSIGNAL), EPIPE);
        FAILS(send(widowed[0], "x", 1, MSG_NOSIGNAL), EPIPE);
        put(half[1], "reply");
        CHECK(reads_exactly(half[0], "reply"));
    }
    CHECK(reads_exactly(half[1], "request") && reads_exactly(half[1], ""));
    CHECK(reads_exactly(widowed[0], "farewell") && reads_exactly(widowed[0], ""));
    return passed();
}
