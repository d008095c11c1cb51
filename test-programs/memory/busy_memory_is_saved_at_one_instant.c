/* Threads rewrite their memory without pause. A page saved earlier or later than the registers holds another round. */
#include "stages.h"

enum { THREADS = 2, PAGES = 1024 };
static volatile long pages[THREADS][PAGES][PAGE / sizeof(long)];

static void sweep(int thread) {
    static __thread long round;
    for (int page = 0; page < PAGES; page++)
        CHECK(pages[thread][page][0]++ == round);
    round++;
    sched_yield();
}

int main(void) {
    repeat_through_stages(THREADS, sweep);
    return passed();
}
