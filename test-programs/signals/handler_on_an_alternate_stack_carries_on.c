/* All stages pass inside a handler, where the kernel refuses to set the signal stack, and the handler then returns. */
#include "stages.h"

static char stack[64 << 10];

static int stack_flags(void) {
    stack_t current;
    CHECK(sigaltstack(NULL, &current) == 0 && current.ss_sp == stack && current.ss_size == sizeof stack);
    return current.ss_flags;
}

static void stay(int number) {
    while (next_stage())
        CHECK(stack_flags() == SS_ONSTACK && blocked(number));
}

int main(void) {
    OK(sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL));
    handle(SIGUSR1, stay, SA_ONSTACK);
    CHECK(raise(SIGUSR1) == 0 && stack_flags() == 0 && !blocked(SIGUSR1));
    return passed();
}
