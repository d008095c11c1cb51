/* A restarted process is new to the kernel, which counts its time from zero. */
#include "stages.h"
#include <sys/times.h>

static double process_clock(void) { return read_clock(CLOCK_PROCESS_CPUTIME_ID); }
static double thread_clock(void) { return read_clock(CLOCK_THREAD_CPUTIME_ID); }
static double standard_clock(void) { return clock(); }

static double usage(void) {
    struct rusage used;
    OK(getrusage(RUSAGE_SELF, &used));
    return used.ru_utime.tv_sec + used.ru_stime.tv_sec + (used.ru_utime.tv_usec + used.ru_stime.tv_usec) / 1e6;
}

static double ticks(void) {
    struct tms used;
    times(&used);
    return used.tms_utime + used.tms_stime;
}

int main(void) {
    double (*clocks[])(void) = {process_clock, thread_clock, standard_clock, usage, ticks}, last[COUNT(clocks)] = {0};
    while (thread_clock() < 0.2)
        continue;
    do
        for (int i = 0; i < COUNT(clocks); i++) {
            double time = clocks[i]();
            CHECK(time >= last[i]);
            last[i] = time;
        }
    while (next_stage());
    return passed();
}
