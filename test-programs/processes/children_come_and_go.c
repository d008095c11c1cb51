/* Checkpoints find parents suspended in vfork, and children that share their memory or are halfway through exec. */
#include "stages.h"
#include <spawn.h>

enum way { FORK, VFORK, POSIX_SPAWN, SYSTEM, WAYS };

static void run_child(int way) {
    char *arguments[] = {"/bin/sh", "-c", "exit 7", NULL};
    pid_t child;
    if (way == SYSTEM) {
        CHECK(system(arguments[2]) == 7 << 8);
        return;
    }
    if (way == POSIX_SPAWN)
        CHECK(posix_spawn(&child, arguments[0], NULL, NULL, arguments, environ) == 0);
    else if (!(child = way == FORK ? fork() : vfork()))
        _exit(execv(arguments[0], arguments));
    CHECK(child > 0 && exit_status(child) == 7);
}

int main(void) {
    repeat_through_stages(WAYS, run_child);
    return passed();
}
