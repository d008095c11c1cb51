/* A daemon's parent, who led its session and group, is gone. */
#include "stages.h"

static void become_daemon(void) {
    pid_t parent = OK(setsid());
    if (OK(fork()))
        _exit(0);
    UNTIL(getppid() != parent);
    pid_t self = getpid();
    while (next_step())
        CHECK(getpid() == self && getsid(0) == parent && getpgrp() == parent);
}

int main(void) {
    struct worker daemon = hire(become_daemon);
    CHECK(exit_status(daemon.pid) == 0);
    while (next_stage()) {
        step(daemon);
        FAILS(waitpid(-1, NULL, WNOHANG), ECHILD);
    }
    release(daemon);
    return passed();
}
