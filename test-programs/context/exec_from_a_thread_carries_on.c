/* The thread that calls exec takes over the process id, and the kernel ends the others. */
#include "stages.h"

static void *exec_at_next_stage(void *unused) {
    if (next_stage())
        exec_again();
    return NULL;
}

int main(int argc, char **argv) {
    take_over(argv);
    CHECK(gettid() == getpid());
    join(spawn(exec_at_next_stage, 0));
    return passed();
}
