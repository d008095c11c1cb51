/* Each thread's handler runs on that thread's own signal stack, which nothing else has written to. */
#include "stages.h"

enum { SIZE = 64 << 10 };
static __thread char *volatile handler_frame;

static void note_frame(int number) { handler_frame = __builtin_frame_address(0); }

static void *keep_stack(void *unused) {
    char *stack = map_noise(SIZE, 1);
    OK(sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = SIZE}, NULL));
    sit_out();
    CHECK(holds(stack, SIZE, 1));
    CHECK(raise(SIGUSR1) == 0 && handler_frame > stack && handler_frame < stack + SIZE);
    return NULL;
}

int main(void) {
    stack_t own;
    handle(SIGUSR1, note_frame, SA_ONSTACK);
    run_threads(2, keep_stack);
    CHECK(sigaltstack(NULL, &own) == 0 && own.ss_flags == SS_DISABLE);
    return passed();
}
