/* Full queues hold clients that are silent, have sent data, and have gone. A child waits for its answer throughout. */
#include "stages.h"
#include <sys/un.h>

enum { LARGE_BYTES = 100 << 10 };

static int serve(int kind, struct sockaddr_un *address, int backlog) {
    int fd = OK(socket(AF_UNIX, kind, 0));
    OK(bind(fd, address, sizeof *address));
    OK(listen(fd, backlog));
    return fd;
}

static int dial(int kind, struct sockaddr_un *address) {
    int fd = OK(socket(AF_UNIX, kind, 0));
    OK(connect(fd, address, sizeof *address));
    return fd;
}

static int answer(int listener) {
    CHECK(readable(listener));
    return OK(accept(listener, NULL, NULL));
}

int main(void) {
    struct sockaddr_un streams = {AF_UNIX, "streams"}, packets = {AF_UNIX, ""}, removed = {AF_UNIX, "removed"};
    strcpy(packets.sun_path + 1, shared_name());
    int listener = serve(SOCK_STREAM, &streams, 2), packet_listener = serve(SOCK_SEQPACKET, &packets, 1);
    int hidden = serve(SOCK_STREAM, &removed, 1), patient = dial(SOCK_STREAM, &removed), epoll = OK(epoll_create1(0));
    OK(unlink("removed"));
    pid_t child = IN_CHILD(int fd = dial(SOCK_SEQPACKET, &packets); put(fd, "first"); put(fd, "second");
                           write_file("asked", ""); CHECK(reads_exactly(fd, "answer")));
    UNTIL(exists("asked"));
    char *bytes = map_noise(LARGE_BYTES, 0);
    for (;;) {
        int silent = dial(SOCK_STREAM | SOCK_CLOEXEC, &streams), large = dial(SOCK_STREAM, &streams);
        int gone = dial(SOCK_STREAM, &streams), twin = OK(dup(silent));
        OK(fcntl(silent, F_SETFL, O_NONBLOCK));
        watch(epoll, silent, EPOLLIN, 7);
        fill(bytes, LARGE_BYTES, stage);
        CHECK(write(large, bytes, LARGE_BYTES) == LARGE_BYTES);
        OK(shutdown(large, SHUT_WR));
        put(gone, format("bye %d", stage));
        close(gone);
        if (!next_stage())
            break;
        int servers[] = {answer(listener), 0, 0};
        servers[1] = answer(listener), servers[2] = answer(listener);
        CHECK(!readable(listener) && !readable(servers[0]) && next_event(epoll) == 0);
        CHECK(fcntl(silent, F_GETFD) == FD_CLOEXEC && fcntl(twin, F_GETFD) == 0 && fcntl(twin, F_GETFL) & O_NONBLOCK);
        put(servers[0], "hello");
        CHECK(next_event(epoll) == 7 && reads_exactly(twin, "hello") && !readable(silent));
        read_fully(servers[1], bytes, LARGE_BYTES);
        CHECK(holds(bytes, LARGE_BYTES, stage - 1) && reads_exactly(servers[1], ""));
        CHECK(reads_exactly(servers[2], format("bye %d", stage - 1)) && reads_exactly(servers[2], ""));
        int all[] = {silent, twin, large, servers[0], servers[1], servers[2]};
        for (int i = 0; i < COUNT(all); i++)
            OK(close(all[i]));
    }
    int server = answer(packet_listener);
    CHECK(reads_exactly(server, "first") && reads_exactly(server, "second"));
    put(server, "answer");
    CHECK(exit_status(child) == 0);
    put(answer(hidden), "at last");
    CHECK(reads_exactly(patient, "at last") && !exists("removed"));
    return passed();
}
