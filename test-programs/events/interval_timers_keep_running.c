/* The real-time timer ticks, and the two CPU timers keep what they have left. A profiler that has been stopped
 * stays so. */
#include "stages.h"

static atomic_long ticks;

static void tick(int number) { ticks++; }

static void stop_profiling(void) {
    struct itimerval setting = {.it_interval = {HOUR}};
    OK(setitimer(ITIMER_PROF, &setting, NULL));
    while (next_step())
        CHECK(getitimer(ITIMER_PROF, &setting) == 0 && !timerisset(&setting.it_value));
}

int main(void) {
    struct worker profiler = hire(stop_profiling);
    int distant[] = {ITIMER_VIRTUAL, ITIMER_PROF};
    struct itimerval found;
    handle(SIGALRM, tick, SA_RESTART);
    OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 10000}, {0, 10000}}, NULL));
    for (int i = 0; i < COUNT(distant); i++)
        OK(setitimer(distant[i], &(struct itimerval){{7, 0}, {HOUR, 0}}, NULL));
    while (next_stage()) {
        step(profiler);
        await_round(&ticks);
        await_round(&ticks);
        for (int i = 0; i < COUNT(distant); i++) {
            OK(getitimer(distant[i], &found));
            CHECK(found.it_interval.tv_sec == 7 && counts_down(&(double){HOUR}, found.it_value.tv_sec));
        }
    }
    dismiss(profiler);
    return passed();
}
