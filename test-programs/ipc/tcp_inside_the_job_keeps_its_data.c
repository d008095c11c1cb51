/* One direction is filled until the sender holds data too, the other is shut down, and the listener keeps its port.
 * Another connection has been reset, and a third is shut for reading. */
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
    int reset = dial(), quitter = OK(accept(listener, NULL, NULL)), deaf = dial();
    OK(accept(listener, NULL, NULL));
    put(quitter, "farewell");
    put(reset, "ignored");
    UNTIL(readable(quitter));
    close(quitter);
    OK(shutdown(deaf, SHUT_RD));
    while (next_stage()) {
        CHECK(readable(deaf) && reads_exactly(deaf, ""));
        int caller = dial(), answerer = OK(accept(listener, NULL, NULL));
        put(caller, "hello");
        CHECK(yields(answerer, "hello"));
        close(caller);
        close(answerer);
    }
    CHECK(reads_exactly(reset, "farewell"));
    FAILS(read(reset, &(char){0}, 1), ECONNRESET);
    char *got = malloc(sent);
    read_fully(server, got, sent);
    CHECK(!memcmp(got, data, sent) && !readable(server));
    CHECK(yields(client, "greeting") && reads_exactly(client, ""));
    CHECK(getsockopt(client, IPPROTO_TCP, TCP_NODELAY, &no_delay, &(socklen_t){sizeof no_delay}) == 0 && no_delay);
    return passed();
}
