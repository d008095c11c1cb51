/* glibc answers sched_getcpu from the rseq area, which goes stale unless the kernel still updates it. */
#include "stages.h"

static void visit_every_core(void) {
    cpu_set_t allowed, one;
    OK(sched_getaffinity(0, sizeof allowed, &allowed));
    for (int core = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &allowed)) {
            CPU_ZERO(&one);
            CPU_SET(core, &one);
            OK(sched_setaffinity(0, sizeof one, &one));
            CHECK(sched_getcpu() == core);
        }
    OK(sched_setaffinity(0, sizeof allowed, &allowed));
}

static void *visit_later(void *unused) {
    sit_out();
    visit_every_core();
    return NULL;
}

int main(void) {
    run_threads(2, visit_later);
    visit_every_core();
    return passed();
}
