/* It delivers the signal that was pending at the checkpoint, and leaves another alone. */
#include "stages.h"
#include <sys/signalfd.h>

int main(void) {
    struct signalfd_siginfo info;
    sigset_t mask = only(SIGRTMIN);
    block(SIGRTMIN);
    block(SIGUSR1);
    int fd = OK(signalfd(-1, &mask, SFD_NONBLOCK));
    OK(kill(getpid(), SIGUSR1));
    while (OK(sigqueue(getpid(), SIGRTMIN, (union sigval){stage})), next_stage()) {
        CHECK(read(fd, &info, sizeof info) == sizeof info && info.ssi_int == stage - 1);
        FAILS(read(fd, &info, sizeof info), EAGAIN);
    }
    return passed();
}
