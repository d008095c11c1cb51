/* The ids have gaps. Timers signal the process, signal one thread, start threads, or only count down. */
#include "stages.h"

static atomic_long callbacks;

static void call_back(union sigval unused) { callbacks++; }

static timer_t timer(struct sigevent event, double period) {
    timer_t gap, id;
    OK(timer_create(CLOCK_MONOTONIC, NULL, &gap));
    OK(timer_create(CLOCK_MONOTONIC, &event, &id));
    OK(timer_delete(gap));
    OK(timer_settime(id, 0, &(struct itimerspec){timespec_of(period), timespec_of(period)}, NULL));
    return id;
}

static void take_ticks(int number) {
    for (int tick = 0; tick < 3; tick++) {
        siginfo_t info = take_signal(number);
        CHECK(info.si_code == SI_TIMER && info.si_value.sival_int == number);
    }
}

int main(void) {
    struct itimerspec setting;
    double left = HOUR;
    block(SIGUSR1);
    block(SIGRTMIN);
    struct sigevent to_thread = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGRTMIN, .sigev_value = {SIGRTMIN}};
    to_thread._sigev_un._tid = gettid();
    timer_t timers[] = {
        timer((struct sigevent){.sigev_notify = SIGEV_NONE}, HOUR),
        timer((struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1, .sigev_value = {SIGUSR1}}, 0.01),
        timer((struct sigevent){.sigev_notify = SIGEV_THREAD, .sigev_notify_function = call_back}, 0.01),
        timer(to_thread, 0.01),
    };
    while (next_stage()) {
        OK(timer_gettime(timers[0], &setting));
        CHECK(counts_down(&left, seconds(setting.it_value)) && setting.it_interval.tv_sec == HOUR);
        take_ticks(SIGUSR1);
        take_ticks(SIGRTMIN);
        await_round(&callbacks);
    }
    for (int i = 0; i < COUNT(timers); i++)
        OK(timer_delete(timers[i]));
    return passed();
}
