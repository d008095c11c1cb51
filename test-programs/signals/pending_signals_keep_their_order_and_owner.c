/* Signals wait for the process and for one thread, each with its value and sender. */
#include "stages.h"

enum { QUEUED = 100 };

static bool pending(int number) {
    sigset_t set;
    OK(sigpending(&set));
    return sigismember(&set, number);
}

static void take_queue(int number) {
    for (int value = 0; value < QUEUED; value++) {
        siginfo_t info = take_signal(number);
        CHECK(info.si_code == SI_QUEUE && info.si_value.sival_int == value && info.si_pid == getpid());
    }
    CHECK(!pending(number));
}

static void *keep_own(void *unused) {
    CHECK(raise(SIGUSR2) == 0);
    for (int value = 0; value < QUEUED; value++)
        CHECK(pthread_sigqueue(pthread_self(), SIGRTMAX, (union sigval){value}) == 0);
    sit_out();
    take_signal(SIGUSR2);
    take_queue(SIGRTMAX);
    take_queue(SIGRTMIN);
    return NULL;
}

int main(void) {
    int numbers[] = {SIGUSR1, SIGUSR2, SIGTERM, SIGRTMIN, SIGRTMAX};
    for (int i = 0; i < COUNT(numbers); i++)
        block(numbers[i]);
    OK(kill(getpid(), SIGUSR1));
    OK(kill(getpid(), SIGTERM));
    for (int value = 0; value < QUEUED; value++)
        OK(sigqueue(getpid(), SIGRTMIN, (union sigval){value}));
    pthread_t thread = spawn(keep_own, 0);
    UNTIL(threads_set_up);
    while (next_stage())
        CHECK(pending(SIGUSR1) && pending(SIGTERM) && !pending(SIGUSR2) && !pending(SIGRTMAX));
    join(thread);
    siginfo_t info = take_signal(SIGUSR1);
    CHECK(info.si_code == SI_USER && info.si_pid == getpid() && info.si_uid == getuid() && !pending(SIGUSR1));
    return passed();
}
