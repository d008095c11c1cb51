/* unsavable userfaultfd|seccomp|connection|io_uring|code|several: takes on, in stage 1, something that no checkpoint
 * can hold, or with `several` another in each stage. Stage 2 accepts the connection and stage 3 closes the userfaultfd;
 * a seccomp filter stays for good. */
#include "stages.h"
#include <linux/filter.h>
#include <linux/io_uring.h>
#include <linux/seccomp.h>
#include <linux/userfaultfd.h>
#include <pty.h>
#include <sys/shm.h>

#ifndef UFFD_USER_MODE_ONLY
#define UFFD_USER_MODE_ONLY 1
#endif

static void install_filter(void) {
    struct sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){1, &allow}));
}

static int client, listener;

/* A byte with a descriptor, for `sendmsg` or `recvmsg`. */
static struct msghdr *parcel(int fd) {
    static struct {
        struct cmsghdr head;
        int fd;
    } rights;
    static char byte;
    static struct iovec part = {&byte, 1};
    static struct msghdr message = {NULL, 0, &part, 1, &rights, sizeof rights};
    rights.head = (struct cmsghdr){CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS};
    rights.fd = fd;
    return &message;
}

static void leave_caller_waiting(void) {
    struct sockaddr address = {AF_UNIX, "listener"};
    listener = OK(socket(AF_UNIX, SOCK_STREAM, 0)), client = OK(socket(AF_UNIX, SOCK_STREAM, 0));
    OK(bind(listener, &address, sizeof address));
    OK(listen(listener, 1));
    OK(connect(client, &address, sizeof address));
    OK(sendmsg(client, parcel(listener), 0));
}

static void answer_caller(void) {
    int server = OK(accept(listener, NULL, NULL));
    struct msghdr *message = parcel(-1);
    CHECK(recvmsg(server, message, 0) == 1);
    CHECK(stat_of(*(int *)CMSG_DATA(CMSG_FIRSTHDR(message))).st_ino == stat_of(listener).st_ino);
    put(server, "answer");
    CHECK(reads_exactly(client, "answer"));
}

static void start_polled_ring(void) {
    struct io_uring_params layout = {.flags = IORING_SETUP_SQPOLL};
    OK(syscall(SYS_io_uring_setup, 4, &layout));
}

static void make_directory_by_generated_code(void) {
    unsigned char code[] = {0xb8, SYS_mkdir, 0, 0, 0, 0x0f, 0x05, 0xc3}; /* mov eax, SYS_mkdir; syscall; ret */
    char *page = map(PAGE, READ_WRITE | PROT_EXEC, MAP_PRIVATE, -1);
    OK(((long (*)(const char *, int))memcpy(page + 101, code, sizeof code))("made", 0700));
}

static int master, written;

static void *read_terminal_soon(void *unused) {
    static char output[32 << 10];
    usleep(200000);
    read_fully(master, output, written);
    return NULL;
}

static void take_on_another(void) {
    static int fd, slave;
    static char *segment, line[100];
    static pthread_t reader;
    if (stage == 1) {
        fd = OK(open("/", O_RDONLY));
        OK(fcntl(fd, F_NOTIFY, DN_RENAME));
    } else if (stage == 2) {
        struct sock_fprog filter = {1, &(struct sock_filter)BPF_STMT(BPF_RET | BPF_K, 0)};
        close(fd);
        fd = OK(socket(AF_INET, SOCK_DGRAM, 0));
        OK(setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter));
    } else if (stage == 3) {
        int id = OK(shmget(IPC_PRIVATE, 2 * PAGE, 0600));
        close(fd);
        segment = shmat(id, NULL, 0);
        OK(shmctl(id, IPC_RMID, NULL));
        OK(munmap(segment, PAGE));
    } else if (stage == 4) {
        OK(munmap(segment + PAGE, PAGE));
        OK(openpty(&master, &slave, NULL, NULL, NULL));
        OK(fcntl(slave, F_SETFL, O_NONBLOCK));
        for (int round = 0; round < 5; round++, usleep(10000))
            for (int more; (more = write(slave, line, sizeof line)) > 0;)
                written += more;
        reader = spawn(read_terminal_soon, 0);
    } else if (stage == 5) {
        join(reader);
    }
}

int main(int argc, char **argv) {
    int fd = -1;
    while (next_stage()) {
        if (!strcmp(argv[1], "several"))
            take_on_another();
        else if (stage == 1 && !strcmp(argv[1], "seccomp"))
            install_filter();
        else if (stage == 1 && !strcmp(argv[1], "connection"))
            leave_caller_waiting();
        else if (stage == 1 && !strcmp(argv[1], "io_uring"))
            start_polled_ring();
        else if (stage == 1 && !strcmp(argv[1], "code"))
            make_directory_by_generated_code();
        else if (stage == 1)
            fd = OK(syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY));
        if (stage == 2 && listener)
            answer_caller();
        if (stage == 3)
            close(fd);
    }
    return passed();
}
