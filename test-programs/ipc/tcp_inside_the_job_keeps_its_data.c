/* One direction is filled until the sender holds data too, the other is shut down, and the listener keeps its port. */
#include "stages.h"
#include <netinet/in.h>
#include <netinet/tcp.h>

static struct sockaddr_in address = {.sin_family = AF_INET};

static int dial(void) {
    int fd = OK(socket(AF_INET, SOCK_STREAM, 0));
    OK(connect(fd, &address, sizeof address));
    return fd;
}

int main(void) {
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    int listener = OK(socket(AF_INET, SOCK_STREAM, 0)), no_delay;
    OK(bind(listener, &address, sizeof address));
    OK(getsockname(listener, &address, &(socklen_t){sizeof address}));
    OK(listen(listener, 4));
    int client = dial(), server = OK(accept(listener, NULL, NULL));
    OK(setsockopt(client, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
    put(server, "greeting");
    OK(shutdown(server, SHUT_WR));
    char *data = map_noise(16 * MIB, 1);
    size_t sent = 0;
    for (ssize_t more; (more = send(client, data + sent, 16 * MIB - sent, MSG_DONTWAIT)) > 0;)
        sent += more;
    while (next_stage()) {
        int caller = dial(), answerer = OK(accept(listener, NULL, NULL));
        put(caller, "hello");
        CHECK(yields(answerer, "hello"));
        close(caller);
        close(answerer);
    }
    char *got = malloc(sent);
    read_fully(server, got, sent);
    CHECK(!memcmp(got, data, sent) && !readable(server));
    CHECK(yields(client, "greeting") && reads_exactly(client, ""));
    CHECK(getsockopt(client, IPPROTO_TCP, TCP_NODELAY, &no_delay, &(socklen_t){sizeof no_delay}) == 0 && no_delay);
    return passed();
}
