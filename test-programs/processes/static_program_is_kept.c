/* Linked with -static, so there is no dynamic loader to load anything into it. */
#include "stages.h"
#include <sys/auxv.h>

static __thread char mine[PAGE];

static void *keep(void *number) {
    pid_t id = gettid();
    fill(mine, PAGE, (intptr_t)number);
    sit_out();
    CHECK(holds(mine, PAGE, (intptr_t)number) && gettid() == id);
    return NULL;
}

int main(void) {
    double began = now();
    CHECK(!getauxval(AT_BASE));
    run_threads(2, keep);
    CHECK(now() > began && malloc(64 << 10));
    return passed();
}
