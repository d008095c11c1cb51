/* Each keeps its status, and bringing them back sends the parent no second SIGCHLD. */
#include "stages.h"

static atomic_int deaths;

static void count(int number) { deaths++; }

int main(void) {
    handle(SIGCHLD, count, SA_RESTART);
    pid_t exited = IN_CHILD(_exit(42));
    UNTIL(deaths == 1);
    pid_t killed = IN_CHILD(raise(SIGTERM));
    UNTIL(deaths == 2);
    while (next_stage())
        CHECK(deaths == 2 && kill(exited, 0) == 0);
    CHECK(exit_status(exited) == 42 && exit_status(killed) == 128 + SIGTERM);
    FAILS(wait(NULL), ECHILD);
    return passed();
}
