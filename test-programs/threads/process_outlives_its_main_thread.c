/* The main thread is a zombie, so /proc/PID shows neither memory nor descriptors. */
#include "stages.h"

static void *carry_on(void *main_thread) {
    pid_t process = getpid(), self = gettid();
    int ends[2];
    OK(pipe(ends));
    put(ends[1], "unread");
    join((pthread_t)main_thread);
    UNTIL(state_of(process) == 'Z');
    while (next_stage())
        CHECK(getpid() == process && gettid() == self);
    CHECK(yields(ends[0], "unread"));
    exit(passed());
}

int main(void) {
    spawn(carry_on, pthread_self());
    pthread_exit(NULL);
}
