/* Slow servers, over TCP and a Unix socket, always have callers that wait with a question or for room in the queue. */
#include "stages.h"
#include <netinet/in.h>
#include <sys/un.h>

static struct sockaddr_in inet = {AF_INET};
static struct sockaddr_un local = {AF_UNIX, "listener"};
static int listeners[2];

static void *serve(void *which) {
    for (uint64_t question;; usleep(3000)) {
        int fd = OK(accept(listeners[(intptr_t)which], NULL, NULL));
        read_fully(fd, (char *)&question, sizeof question);
        CHECK(write(fd, &(uint64_t){noise(question)}, sizeof question) == sizeof question);
        close(fd);
    }
}

static void ask(int number) {
    static atomic_ulong questions;
    uint64_t question = questions++, answer;
    int fd = OK(socket(number % 2 ? AF_UNIX : AF_INET, SOCK_STREAM, 0));
    OK(number % 2 ? connect(fd, &local, sizeof local) : connect(fd, &inet, sizeof inet));
    CHECK(write(fd, &question, sizeof question) == sizeof question);
    read_fully(fd, (char *)&answer, sizeof answer);
    CHECK(answer == noise(question));
    close(fd);
}

int main(void) {
    inet.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    listeners[0] = OK(socket(AF_INET, SOCK_STREAM, 0)), listeners[1] = OK(socket(AF_UNIX, SOCK_STREAM, 0));
    OK(setsockopt(listeners[0], SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
    OK(bind(listeners[0], &inet, sizeof inet));
    OK(getsockname(listeners[0], &inet, &(socklen_t){sizeof inet}));
    OK(bind(listeners[1], &local, sizeof local));
    OK(listen(listeners[0], 8));
    OK(listen(listeners[1], 1));
    spawn(serve, 0), spawn(serve, 1);
    repeat_through_stages(8, ask);
    return passed();
}
