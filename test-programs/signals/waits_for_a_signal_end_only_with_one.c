/* Most of these calls swap the mask while they wait, and must put the old one back when the signal comes. */
#include "stages.h"

enum kind { PAUSE, SIGSUSPEND, PPOLL, PSELECT, EPOLL_PWAIT, KINDS };
static __thread volatile bool handled;

static void note(int number) { handled = true; }

static int wait_in(enum kind kind) {
    sigset_t mask = only(SIGUSR2);
    switch (kind) {
    case PAUSE:
        return pause();
    case SIGSUSPEND:
        return sigsuspend(&mask);
    case PPOLL:
        return ppoll(NULL, 0, NULL, &mask);
    case PSELECT:
        return pselect(0, NULL, NULL, NULL, NULL, &mask);
    default:
        return epoll_pwait(OK(epoll_create1(0)), &(struct epoll_event){0}, 1, -1, &mask);
    }
}

static void *wait_once(void *argument) {
    enum kind kind = (intptr_t)argument;
    if (kind != PAUSE)
        block(SIGUSR1);
    FAILS(wait_in(kind), EINTR);
    CHECK(handled && over && blocked(SIGUSR1) == (kind != PAUSE) && !blocked(SIGUSR2));
    return NULL;
}

int main(void) {
    pthread_t threads[KINDS];
    handle(SIGUSR1, note, SA_RESTART);
    for (int kind = 0; kind < KINDS; kind++)
        threads[kind] = spawn(wait_once, kind);
    let_threads_block();
    all_stages();
    let_threads_block();
    for (int kind = 0; kind < KINDS; kind++) {
        CHECK(pthread_kill(threads[kind], SIGUSR1) == 0);
        join(threads[kind]);
    }
    return passed();
}
