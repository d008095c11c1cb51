/* Distant relative and absolute timers, a periodic one, one that has expired unread, and one never set. */
#include "stages.h"
#include <sys/timerfd.h>

static int timer(clockid_t clock, int flags, double first, double period) {
    int fd = OK(timerfd_create(clock, 0));
    OK(timerfd_settime(fd, flags, &(struct itimerspec){timespec_of(period), timespec_of(first)}, NULL));
    return fd;
}

static double time_left(int fd) {
    struct itimerspec setting;
    OK(timerfd_gettime(fd, &setting));
    return seconds(setting.it_value);
}

int main(void) {
    int distant[] = {timer(CLOCK_MONOTONIC, 0, HOUR, 0), timer(CLOCK_MONOTONIC, TFD_TIMER_ABSTIME, now() + HOUR, 0),
                     timer(CLOCK_REALTIME, TFD_TIMER_ABSTIME, read_clock(CLOCK_REALTIME) + HOUR, 0)};
    double left[] = {HOUR, HOUR, HOUR};
    int periodic = timer(CLOCK_MONOTONIC, 0, 0.01, 0.01), unset = timer(CLOCK_MONOTONIC, 0, 0, 0);
    int expired = timer(CLOCK_BOOTTIME, 0, 0.001, 0);
    UNTIL(readable(expired));
    while (next_stage()) {
        for (int i = 0; i < COUNT(distant); i++)
            CHECK(counts_down(&left[i], time_left(distant[i])) && !readable(distant[i]));
        CHECK(take_count(periodic) && take_count(periodic));
        CHECK(!readable(unset) && time_left(unset) == 0);
    }
    CHECK(take_count(expired) == 1 && !readable(expired));
    return passed();
}
