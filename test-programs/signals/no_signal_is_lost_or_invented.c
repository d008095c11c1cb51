/* Numbered signals and faults are always on their way, and any other signal is a failure. */
#include "stages.h"

static atomic_int received;

static void unexpected(int number) { failed(__FILE__, __LINE__, format("signal %d never comes", number)); }

static void count(int number, siginfo_t *info, void *context) { CHECK(info->si_value.sival_int == received++); }

static void provoke(int fault) {
    static int sent;
    if (fault) {
        CHECK(fault_of(NULL, false) == SIGSEGV);
        return;
    }
    OK(sigqueue(getpid(), SIGRTMIN, (union sigval){sent++}));
    while (received != sent)
        sched_yield();
}

int main(void) {
    for (int number = 1; number < NSIG; number++)
        signal(number, unexpected);
    OK(sigaction(SIGRTMIN, &(struct sigaction){.sa_sigaction = count, .sa_flags = SA_SIGINFO}, NULL));
    repeat_through_stages(2, provoke);
    return passed();
}
