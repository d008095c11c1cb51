/* Each stage is a new program image in the same process, with the descriptors and pending signals that exec keeps. */
#include "stages.h"

enum { KEPT = 20, CLOSED = 21 };

int main(int argc, char **argv) {
    if (take_over(argv)) {
        CHECK(yields(KEPT, format("%d;", getpid())));
        FAILS(fcntl(CLOSED, F_GETFD), EBADF);
        take_signal(SIGUSR1);
        close(KEPT);
    }
    int ends[2];
    OK(pipe2(ends, O_CLOEXEC));
    OK(dup2(ends[0], KEPT));
    OK(dup3(ends[1], CLOSED, O_CLOEXEC));
    put(CLOSED, format("%d;", getpid()));
    block(SIGUSR1);
    OK(kill(getpid(), SIGUSR1));
    if (next_stage())
        exec_again();
    return passed();
}
