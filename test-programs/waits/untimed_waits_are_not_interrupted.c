/* One thread sleeps in each call through all stages, and the call then returns what it was waiting for. */
#include "stages.h"
#include <semaphore.h>

enum kind { READ, RECEIVE, POLL, SELECT, EPOLL, SEMAPHORE, SIGNAL, KINDS };
static int bytes[2], messages[2], bell[2];
static sem_t semaphore;

static void *wait_once(void *kind) {
    fd_set set;
    FD_ZERO(&set);
    FD_SET(bell[0], &set);
    int epoll = OK(epoll_create1(0));
    watch(epoll, bell[0], EPOLLIN, 1);
    switch ((intptr_t)kind) {
    case READ:
        CHECK(reads_exactly(bytes[0], "bytes"));
        break;
    case RECEIVE:
        CHECK(recv(messages[0], (char[16]){0}, 16, 0) == sizeof "message" - 1);
        break;
    case POLL:
        CHECK(poll(&(struct pollfd){.fd = bell[0], .events = POLLIN}, 1, -1) == 1);
        break;
    case SELECT:
        CHECK(select(bell[0] + 1, &set, NULL, NULL, NULL) == 1);
        break;
    case EPOLL:
        CHECK(epoll_wait(epoll, &(struct epoll_event){0}, 1, -1) == 1);
        break;
    case SEMAPHORE:
        OK(sem_wait(&semaphore));
        break;
    case SIGNAL:
        take_signal(SIGUSR1);
    }
    CHECK(over);
    return NULL;
}

int main(void) {
    pthread_t threads[KINDS];
    OK(pipe(bytes));
    OK(pipe(bell));
    OK(socketpair(AF_UNIX, SOCK_DGRAM, 0, messages));
    OK(sem_init(&semaphore, 0, 0));
    block(SIGUSR1);
    for (int kind = 0; kind < KINDS; kind++)
        threads[kind] = spawn(wait_once, kind);
    let_threads_block();
    all_stages();
    put(bytes[1], "bytes");
    put(messages[1], "message");
    put(bell[1], "ring");
    OK(sem_post(&semaphore));
    OK(kill(getpid(), SIGUSR1));
    for (int kind = 0; kind < KINDS; kind++)
        join(threads[kind]);
    return passed();
}
