/* At each checkpoint, a file and a pipe's only reading end exist nowhere but in a socket's queue. */
#include "stages.h"

enum { FILE_FD, PIPE_FD, PASSED };

static void pass(int socket, int fds[PASSED], bool sending) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(PASSED * sizeof *fds)] = {0};
    struct iovec byte = {&(char){0}, 1};
    struct msghdr message = {
        .msg_iov = &byte, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (sending) {
        *header = (struct cmsghdr){CMSG_LEN(PASSED * sizeof *fds), SOL_SOCKET, SCM_RIGHTS};
        memcpy(CMSG_DATA(header), fds, PASSED * sizeof *fds);
        OK(sendmsg(socket, &message, 0));
        close(fds[FILE_FD]);
        close(fds[PIPE_FD]);
    } else {
        CHECK(recvmsg(socket, &message, 0) == 1 && header->cmsg_len == CMSG_LEN(PASSED * sizeof *fds));
        memcpy(fds, CMSG_DATA(header), PASSED * sizeof *fds);
    }
}

int main(void) {
    int pair[2], ends[2];
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
    OK(pipe(ends));
    write_file("input", "123456789");
    put(ends[1], "123456789");
    int fds[PASSED] = {OK(open("input", O_RDONLY)), ends[0]};
    while (pass(pair[0], fds, true), next_stage()) {
        pass(pair[1], fds, false);
        CHECK(yields(fds[FILE_FD], format("%d", stage)) && yields(fds[PIPE_FD], format("%d", stage)));
        put(ends[1], "x");
    }
    return passed();
}
