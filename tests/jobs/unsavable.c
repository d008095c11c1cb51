/* unsavable userfaultfd|seccomp|connection: takes on, in stage 1, something that no checkpoint can hold. Stage 3 closes the
 * userfaultfd; a filter stays for good. */
#include "stages.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <linux/userfaultfd.h>

static void install_filter(void) {
    struct sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){1, &allow}));
}

static void leave_caller_waiting(void) {
    struct sockaddr address = {AF_UNIX, "listener"};
    int listener = OK(socket(AF_UNIX, SOCK_STREAM, 0));
    OK(bind(listener, &address, sizeof address));
    OK(listen(listener, 1));
    OK(connect(OK(socket(AF_UNIX, SOCK_STREAM, 0)), &address, sizeof address));
}

int main(int argc, char **argv) {
    int fd = -1;
    while (next_stage()) {
        if (stage == 1 && !strcmp(argv[1], "seccomp"))
            install_filter();
        else if (stage == 1 && !strcmp(argv[1], "connection"))
            leave_caller_waiting();
        else if (stage == 1)
            fd = OK(syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY));
        if (stage == 3)
            close(fd);
    }
    return passed();
}
