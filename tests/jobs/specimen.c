// The job of the stores in tests/fixtures: two processes with one of several kinds of descriptor, and a file that
// changes after the checkpoint. It has no C library, which would be stored with it.

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

// The agent hooks a site only if it can tell which call is made there.
__attribute__((always_inline)) static inline long call(long number, long first, long second, long third, long fourth) {
    register long r10 __asm__("r10") = fourth;
    __asm__ volatile("syscall" : "+a"(number) : "D"(first), "S"(second), "d"(third), "r"(r10) : "rcx", "r11", "memory");
    return number;
}

static void await(const char *name) {
    static const long pause[2] = {0, 10000000};
    while (call(SYS_access, (long)name, F_OK, 0, 0)) call(SYS_nanosleep, (long)pause, 0, 0, 0);
}

static void put(const char *name) {
    call(SYS_write, call(SYS_open, (long)name, O_WRONLY | O_CREAT | O_TRUNC, 0600, 0), (long)"specimen\n", 9, 0);
}

void _start(void) {
    static int ends[2], pair[2];
    static struct epoll_event event = {.events = EPOLLIN};
    call(SYS_pipe, (long)ends, 0, 0, 0);
    call(SYS_write, ends[1], (long)"unread", 6, 0);
    call(SYS_socketpair, AF_UNIX, SOCK_STREAM, 0, (long)pair);
    call(SYS_epoll_ctl, call(SYS_epoll_create1, 0, 0, 0, 0), EPOLL_CTL_ADD, call(SYS_eventfd, 1, 0, 0, 0), (long)&event);
    if (call(SYS_fork, 0, 0, 0, 0)) {
        put("ready");
        await("saved");
        call(SYS_rename, (long)"ready", (long)"moved", 0, 0);
        put("changed");
    }
    await("never");
}
