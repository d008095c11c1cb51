/* It signals the child, and reports its death. */
#include "stages.h"

int main(void) {
    siginfo_t info;
    pid_t child = IN_CHILD(pause());
    int pidfd = OK(syscall(SYS_pidfd_open, child, 0));
    while (next_stage())
        CHECK(!readable(pidfd) && syscall(SYS_pidfd_send_signal, pidfd, 0, NULL, 0) == 0);
    OK(syscall(SYS_pidfd_send_signal, pidfd, SIGTERM, NULL, 0));
    UNTIL(readable(pidfd));
    CHECK(waitid(P_PIDFD, pidfd, &info, WEXITED) == 0 && info.si_status == SIGTERM);
    return passed();
}
