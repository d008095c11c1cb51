/* The real-time timer ticks, and the two CPU timers keep what they have left. */
#include "stages.h"

static atomic_long ticks;

static void tick(int number) { ticks++; }

int main(void) {
    int distant[] = {ITIMER_VIRTUAL, ITIMER_PROF};
    struct itimerval found;
    handle(SIGALRM, tick, SA_RESTART);
    OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 10000}, {0, 10000}}, NULL));
    for (int i = 0; i < COUNT(distant); i++)
        OK(setitimer(distant[i], &(struct itimerval){{7, 0}, {HOUR, 0}}, NULL));
    while (next_stage()) {
        await_round(&ticks);
        await_round(&ticks);
        for (int i = 0; i < COUNT(distant); i++) {
            OK(getitimer(distant[i], &found));
            CHECK(found.it_interval.tv_sec == 7 && counts_down(&(double){HOUR}, found.it_value.tv_sec));
        }
    }
    return passed();
}
