/* Listeners under a path and an abstract name each have an accepted connection, and take new ones. One more is
 * held by a process that has left the directory in which it bound it. */
#include "stages.h"
#include <sys/un.h>

static int dial(const struct sockaddr_un *address) {
    int fd = OK(socket(AF_UNIX, SOCK_STREAM, 0));
    OK(connect(fd, address, sizeof *address));
    put(fd, format("%d", stage));
    return fd;
}

static const struct sockaddr_un left_behind = {AF_UNIX, "daemon"};

static void serve_from_elsewhere(void) {
    int listener = OK(socket(AF_UNIX, SOCK_STREAM, 0));
    OK(bind(listener, &left_behind, sizeof left_behind));
    OK(listen(listener, 4));
    OK(chdir("/"));
    while (next_step())
        CHECK(reads_exactly(OK(accept(listener, NULL, NULL)), format("%d", stage)));
}

int main(void) {
    struct worker daemon = hire(serve_from_elsewhere);
    struct sockaddr_un addresses[] = {{AF_UNIX, "listener"}, {AF_UNIX, ""}}, mailbox = {AF_UNIX, "mailbox"};
    strcpy(addresses[1].sun_path + 1, shared_name());
    int listeners[2], clients[2], servers[2];
    for (int i = 0; i < COUNT(addresses); i++) {
        listeners[i] = OK(socket(AF_UNIX, SOCK_STREAM, 0));
        OK(bind(listeners[i], &addresses[i], sizeof *addresses));
        OK(listen(listeners[i], 4));
        clients[i] = dial(&addresses[i]);
        servers[i] = OK(accept(listeners[i], NULL, NULL));
    }
    int receiver = OK(socket(AF_UNIX, SOCK_DGRAM, 0)), sender = OK(socket(AF_UNIX, SOCK_DGRAM, 0));
    OK(bind(receiver, &mailbox, sizeof mailbox));
    OK(sendto(sender, "letter", 6, 0, &mailbox, sizeof mailbox));
    while (next_stage()) {
        dial(&left_behind);
        step(daemon);
        for (int i = 0; i < COUNT(addresses); i++) {
            CHECK(reads_exactly(servers[i], format("%d", stage - 1)));
            put(clients[i], format("%d", stage));
            dial(&addresses[i]);
            CHECK(reads_exactly(OK(accept(listeners[i], NULL, NULL)), format("%d", stage)));
        }
        CHECK(reads_exactly(receiver, "letter") && !readable(receiver));
        OK(sendto(sender, "letter", 6, 0, &mailbox, sizeof mailbox));
    }
    dismiss(daemon);
    return passed();
}
