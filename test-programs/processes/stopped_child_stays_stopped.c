/* The parent has already heard of the stop, and hears nothing more until it continues the child. */
#include "stages.h"

int main(void) {
    int status;
    pid_t child = IN_CHILD(raise(SIGSTOP); _exit(7));
    CHECK(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
    while (next_stage()) {
        UNTIL(state_of(child) == 'T');
        CHECK(waitpid(child, &status, WNOHANG | WUNTRACED | WCONTINUED) == 0);
    }
    OK(kill(child, SIGCONT));
    CHECK(exit_status(child) == 7);
    return passed();
}
