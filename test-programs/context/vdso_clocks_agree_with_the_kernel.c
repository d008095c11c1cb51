/* Checkpoints find a thread inside the vDSO, whose code and data pages belong to the kernel. */
#include "stages.h"

static const clockid_t clocks[] = {CLOCK_MONOTONIC, CLOCK_MONOTONIC_RAW, CLOCK_MONOTONIC_COARSE, CLOCK_BOOTTIME};

static double ask_kernel(clockid_t clock) {
    struct timespec time;
    OK(syscall(SYS_clock_gettime, clock, &time));
    return seconds(time);
}

static void compare(int unused) {
    static double last[COUNT(clocks)];
    for (int i = 0; i < COUNT(clocks); i++)
        for (int turn = 0; turn < 100; turn++) {
            double time = turn ? read_clock(clocks[i]) : ask_kernel(clocks[i]);
            /* The coarse clock lags by up to a tick, by a different amount in each time namespace. */
            CHECK(time >= last[i] - (clocks[i] == CLOCK_MONOTONIC_COARSE ? 0.02 : 0));
            last[i] = time;
        }
}

int main(void) {
    struct timeval wall;
    repeat_through_stages(1, compare);
    OK(gettimeofday(&wall, NULL));
    CHECK(labs(wall.tv_sec - (long)ask_kernel(CLOCK_REALTIME)) < 60 && labs(time(NULL) - wall.tv_sec) < 60);
    return passed();
}
