/* Each waiting datagram still tells who sent it. One is empty and has been peeked at, and one waits behind an error. */
#include "stages.h"
#include <netinet/in.h>

static int bound(struct sockaddr_in *address) {
    int fd = OK(socket(AF_INET, SOCK_DGRAM, 0));
    *address = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    OK(bind(fd, address, sizeof *address));
    OK(getsockname(fd, address, &(socklen_t){sizeof *address}));
    return fd;
}

int main(void) {
    struct sockaddr_in to, from, found;
    int receiver = bound(&to), sender = bound(&from);
    OK(connect(sender, &to, sizeof to));
    struct sockaddr_in here, there;
    int caller = bound(&here), callee = bound(&there);
    OK(connect(caller, &there, sizeof there));
    OK(sendto(callee, "last", 4, 0, &here, sizeof here));
    close(callee);
    put(caller, "too late");
    for (;;) {
        put(sender, "");
        OK(recv(receiver, NULL, 0, MSG_PEEK));
        put(sender, "first");
        put(sender, format("%d", stage));
        UNTIL(readable(receiver));
        if (!next_stage())
            break;
        CHECK(reads_exactly(receiver, ""));
        CHECK(recvfrom(receiver, (char[16]){0}, 16, 0, &found, &(socklen_t){sizeof found}) == 5);
        CHECK(found.sin_port == from.sin_port);
        CHECK(reads_exactly(receiver, format("%d", stage - 1)) && !readable(receiver));
    }
    OK(getsockopt(caller, SOL_SOCKET, SO_ERROR, &(int){0}, &(socklen_t){sizeof(int)}));
    CHECK(readable(caller) && reads_exactly(caller, "last"));
    return passed();
}
