/* A process loses its POSIX locks on a file when it closes any descriptor of it, a checkpointer's included. */
#include "stages.h"
#include <sys/file.h>

static int lock(int fd, int command, short type, off_t start) {
    return fcntl(fd, command, &(struct flock){.l_type = type, .l_start = start, .l_len = 10});
}

static int open_locked(void) { return OK(open("locked", O_RDWR | O_CREAT, 0600)); }

static void contend(void) {
    int fd = open_locked();
    while (next_step()) {
        FAILS(flock(fd, LOCK_SH | LOCK_NB), EWOULDBLOCK);
        FAILS(lock(fd, F_SETLK, F_RDLCK, 0), EAGAIN);
        FAILS(lock(fd, F_SETLK, F_WRLCK, 20), EAGAIN);
        FAILS(lock(fd, F_SETLK, F_RDLCK, 40), EAGAIN);
        OK(lock(fd, F_SETLK, F_WRLCK, 10));
        OK(lock(fd, F_SETLK, F_RDLCK, 20));
    }
    OK(flock(fd, LOCK_EX | LOCK_NB));
    OK(lock(fd, F_SETLK, F_WRLCK, 0));
    OK(lock(fd, F_SETLK, F_WRLCK, 40));
}

int main(void) {
    struct worker rival = hire(contend);
    int fd = open_locked();
    OK(flock(fd, LOCK_EX));
    OK(lock(fd, F_SETLK, F_WRLCK, 0));
    OK(lock(fd, F_SETLK, F_RDLCK, 20));
    OK(lock(fd, F_OFD_SETLK, F_WRLCK, 40));
    while (next_stage())
        step(rival);
    close(fd);
    dismiss(rival);
    return passed();
}
