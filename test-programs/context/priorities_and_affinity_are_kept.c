/* On Linux the nice value, the policy, the disk priority and the set of cores belong to each thread. */
#include "stages.h"

enum { ONE_THREAD = 1, BEST_EFFORT_DISK = 2 << 13, IDLE_DISK = 3 << 13 };

static cpu_set_t allowed;

static int nth_core(int wanted) {
    for (int core = 0;; core++)
        if (CPU_ISSET(core, &allowed) && wanted-- == 0)
            return core;
}

static void *keep_settings(void *argument) {
    int number = (intptr_t)argument, policy = number ? SCHED_BATCH : SCHED_OTHER;
    cpu_set_t pinned, found;
    CPU_ZERO(&pinned);
    CPU_SET(nth_core(number % CPU_COUNT(&allowed)), &pinned);
    OK(sched_setaffinity(0, sizeof pinned, &pinned));
    OK(sched_setscheduler(0, policy, &(struct sched_param){0}));
    int niceness = nice(number + 1);
    int disk = number ? IDLE_DISK : BEST_EFFORT_DISK + 7;
    OK(syscall(SYS_ioprio_set, ONE_THREAD, 0, disk));
    sit_out();
    CHECK(syscall(SYS_ioprio_get, ONE_THREAD, 0) == disk);
    CHECK(nice(0) == niceness && sched_getscheduler(0) == policy);
    CHECK(sched_getaffinity(0, sizeof found, &found) == 0 && CPU_EQUAL(&found, &pinned));
    return NULL;
}

int main(void) {
    cpu_set_t found;
    int niceness = nice(0);
    OK(sched_getaffinity(0, sizeof allowed, &allowed));
    run_threads(2, keep_settings);
    CHECK(nice(0) == niceness && sched_getaffinity(0, sizeof found, &found) == 0 && CPU_EQUAL(&found, &allowed));
    return passed();
}
