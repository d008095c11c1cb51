/* Each thread has its own mask. One blocks everything, glibc's own signals included. */
#include "stages.h"

static void *keep_mask(void *number) {
    uint64_t masks[] = {0, ~0UL, noise(1), noise(2)}, before, after;
    OK(syscall(SYS_rt_sigprocmask, SIG_SETMASK, &masks[(intptr_t)number], NULL, 8));
    OK(syscall(SYS_rt_sigprocmask, SIG_BLOCK, NULL, &before, 8));
    sit_out();
    OK(syscall(SYS_rt_sigprocmask, SIG_BLOCK, NULL, &after, 8));
    CHECK(after == before);
    return NULL;
}

int main(void) {
    block(SIGHUP);
    run_threads(4, keep_mask);
    CHECK(blocked(SIGHUP) && !blocked(SIGINT));
    return passed();
}
