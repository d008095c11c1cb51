/* A full queue holds clients that are silent, have sent more than a window, have urgent data, and have gone. */
#include "stages.h"
#include <netinet/in.h>

enum { SILENT, LARGE, URGENT, GONE, CLIENTS };
enum { LARGE_BYTES = 200 << 10 };

static in_port_t port_of(int fd) {
    struct sockaddr_in address;
    OK(getsockname(fd, &address, &(socklen_t){sizeof address}));
    return address.sin_port;
}

int main(void) {
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}}, from;
    int listener = OK(socket(AF_INET, SOCK_STREAM, 0)), epoll = OK(epoll_create1(0));
    int clients[CLIENTS], servers[CLIENTS];
    OK(bind(listener, &address, sizeof address));
    OK(listen(listener, CLIENTS - 1));
    address.sin_port = port_of(listener);
    char *bytes = map_noise(LARGE_BYTES, 0);
    for (;;) {
        for (int i = 0; i < CLIENTS; i++) {
            clients[i] = OK(socket(AF_INET, SOCK_STREAM | (i == SILENT ? SOCK_NONBLOCK : 0), 0));
            CHECK(connect(clients[i], &address, sizeof address) == -(i == SILENT));
            UNTIL(readable(listener));
        }
        watch(epoll, clients[SILENT], EPOLLIN, 7);
        fill(bytes, LARGE_BYTES, stage);
        CHECK(write(clients[LARGE], bytes, LARGE_BYTES) == LARGE_BYTES);
        OK(shutdown(clients[LARGE], SHUT_WR));
        CHECK(send(clients[URGENT], "now!", 4, MSG_OOB) == 4);
        put(clients[GONE], format("bye %d", stage));
        close(clients[GONE]);
        if (!next_stage())
            return passed();
        CHECK(next_event(epoll) == 0 && connect(clients[SILENT], &address, sizeof address) == 0);
        FAILS(connect(clients[URGENT], &address, sizeof address), EISCONN);
        for (int i = 0; i < CLIENTS; i++) {
            CHECK(readable(listener));
            servers[i] = OK(accept(listener, &from, &(socklen_t){sizeof from}));
            CHECK(i == GONE || from.sin_port == port_of(clients[i]));
        }
        CHECK(!readable(listener) && !readable(servers[SILENT]));
        put(servers[SILENT], "hello");
        UNTIL(next_event(epoll) == 7);
        CHECK(reads_exactly(clients[SILENT], "hello"));
        read_fully(servers[LARGE], bytes, LARGE_BYTES);
        CHECK(holds(bytes, LARGE_BYTES, stage - 1) && reads_exactly(servers[LARGE], ""));
        CHECK(yields(servers[URGENT], "now") && recv(servers[URGENT], bytes, 1, MSG_OOB) == 1 && *bytes == '!');
        CHECK(yields(servers[GONE], format("bye %d", stage - 1)) && reads_exactly(servers[GONE], ""));
        for (int i = 0; i < CLIENTS; i++)
            CHECK(close(servers[i]) == 0 && (i == GONE || close(clients[i]) == 0));
    }
}
