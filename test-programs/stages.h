/* For self-checking programs that move only when a test tells them to:
 *
 *     set up;  while (next_stage()) work;  check;  return passed();
 *
 * The file gateN lets stage N begin, and the file finish ends the loop, so `touch gate1 gate2 finish` runs a
 * program by hand. Each line printed carries a token drawn at start-up, which a program that was started over
 * cannot know. */
#pragma once
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define PAGE ((size_t)4096)
#define MIB ((size_t)1 << 20)
#define READ_WRITE (PROT_READ | PROT_WRITE)

static uint64_t token;
static int stage;

/* ---- Checks ---- */

#define CHECK(condition) ((condition) ? (void)0 : failed(__FILE__, __LINE__, #condition))
#define FAILS(call, error) CHECK((call) == -1 && errno == (error))

/* The result of a call that must not fail. */
#define OK(call)                                                                                                       \
    ({                                                                                                                 \
        long result_ = (call);                                                                                         \
        if (result_ < 0)                                                                                               \
            failed(__FILE__, __LINE__, #call " succeeds");                                                             \
        result_;                                                                                                       \
    })

/* The test bounds the wait, so that a slow machine cannot fail a check. */
#define UNTIL(condition)                                                                                               \
    while (!(condition))                                                                                               \
    usleep(2000)

static inline _Noreturn void failed(const char *file, int line, const char *condition) {
    dprintf(2, "%s:%d, stage %d: not true: %s (errno %d)\n", basename(file), line, stage, condition, errno);
    _exit(1);
}

/* The result lasts until this thread has formatted three more. */
__attribute__((format(printf, 1, 2))) static inline char *format(const char *pattern, ...) {
    static __thread char texts[4][256];
    static __thread unsigned turn;
    char *text = texts[turn++ % COUNT(texts)];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(text, sizeof *texts, pattern, arguments);
    va_end(arguments);
    return text;
}

/* ---- Stages ---- */

/* Where the gates are, for a program that changes its directory. */
static const char *gate_folder = ".";

/* Set when the last stage is done. */
static atomic_bool over;

__attribute__((constructor)) static void draw_token(void) { CHECK(getrandom(&token, sizeof token, 0) == sizeof token); }

static inline bool exists(const char *path) { return access(path, F_OK) == 0; }

static inline void announce_stage(void) { dprintf(1, "%016lx %d\n", token, stage); }

/* One look at the gates: true if the next stage has begun. */
static inline bool try_gate(void) {
    /* Looked at first, so that a restart between the two looks cannot skip a stage. */
    bool finish = exists(format("%s/finish", gate_folder));
    if (exists(format("%s/gate%d", gate_folder, stage + 1))) {
        stage++;
        return true;
    }
    over = finish;
    return false;
}

static inline bool next_stage(void) {
    announce_stage();
    UNTIL(try_gate() || over);
    return !over;
}

static inline void all_stages(void) {
    while (next_stage())
        continue;
}

static inline int passed(void) {
    dprintf(1, "%016lx ok\n", token);
    return 0;
}

/* Starts this program again, with the token and stage as its argument for `take_over`. */
static inline _Noreturn void exec_again(void) {
    execl(program_invocation_name, program_invocation_name, format("%lx:%d", token, stage), NULL);
    failed(__FILE__, __LINE__, "execl succeeds");
}

/* True in a program that `exec_again` has started. */
static inline bool take_over(char **argv) { return argv[1] && sscanf(argv[1], "%lx:%d", &token, &stage) == 2; }

/* ---- Memory ---- */

/* Incompressible data that can be worked out again for checking. */
static inline uint64_t noise(uint64_t index) {
    uint64_t value = token + index * 0x9e3779b97f4a7c15;
    for (int round = 0; round < 2; round++)
        value = (value ^ value >> 29) * 0xd1342543de82ef95;
    return value ^ value >> 32;
}

static inline void fill(void *start, size_t bytes, uint64_t seed) {
    for (size_t at = 0; at < bytes; at += 8)
        memcpy((char *)start + at, &(uint64_t){noise((seed << 32) + at)}, 8);
}

static inline bool holds(const void *start, size_t bytes, uint64_t seed) {
    for (size_t at = 0; at < bytes; at += 8)
        if (memcmp((const char *)start + at, &(uint64_t){noise((seed << 32) + at)}, 8))
            return false;
    return true;
}

static inline bool all_zero(const char *start, size_t bytes) { return !*start && !memcmp(start, start + 1, bytes - 1); }

/* Anonymous memory where `fd` is -1. */
static inline char *map(size_t bytes, int protection, int flags, int fd) {
    char *start = mmap(NULL, bytes, protection, fd < 0 ? flags | MAP_ANONYMOUS : flags, fd, 0);
    CHECK(start != MAP_FAILED);
    return start;
}

static inline char *map_noise(size_t bytes, uint64_t seed) {
    char *start = map(bytes, READ_WRITE, MAP_PRIVATE, -1);
    fill(start, bytes, seed);
    return start;
}

/* ---- Time ---- */

static inline double seconds(struct timespec time) { return time.tv_sec + time.tv_nsec / 1e9; }

static inline struct timespec timespec_of(double time) { return (struct timespec){time, (time - (long)time) * 1e9}; }

static inline double read_clock(clockid_t clock) {
    struct timespec time;
    OK(clock_gettime(clock, &time));
    return seconds(time);
}

static inline double now(void) { return read_clock(CLOCK_MONOTONIC); }

/* Longer than any test, so that a timer set to it never expires. */
enum { HOUR = 3600 };

/* Whether what is left of an hour is plausible: no more than before, and not lost. */
static inline bool counts_down(double *before, double left) {
    bool plausible = left <= *before && left > HOUR / 2;
    *before = left;
    return plausible;
}

/* ---- Descriptors ---- */

static inline void put(int fd, const char *text) { CHECK(write(fd, text, strlen(text)) == (ssize_t)strlen(text)); }

/* Whether the next bytes of a stream are `text`. */
static inline bool yields(int fd, const char *text) {
    for (char got; *text; text++)
        if (read(fd, &got, 1) != 1 || got != *text)
            return false;
    return true;
}

/* Whether one read gives exactly `text`: a whole message, or the end of a stream if it is empty. */
static inline bool reads_exactly(int fd, const char *text) {
    char got[256];
    return read(fd, got, sizeof got) == (ssize_t)strlen(text) && !memcmp(got, text, strlen(text));
}

static inline bool readable(int fd) { return OK(poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0)); }

static inline void read_fully(int fd, char *into, size_t bytes) {
    for (ssize_t got; bytes; into += got, bytes -= got)
        CHECK((got = read(fd, into, bytes)) > 0);
}

static inline off_t offset_of(int fd) { return OK(lseek(fd, 0, SEEK_CUR)); }

static inline struct stat stat_of(int fd) {
    struct stat status;
    OK(fstat(fd, &status));
    return status;
}

static inline void write_file(const char *path, const char *text) {
    int fd = OK(open(path, O_WRONLY | O_CREAT | O_TRUNC, 0644));
    put(fd, text);
    close(fd);
}

/* A new file of noise, open for reading and writing at its start. */
static inline int noise_file(const char *path, size_t bytes, uint64_t seed) {
    int fd = OK(open(path, O_RDWR | O_CREAT | O_EXCL, 0644));
    char *data = map_noise(bytes, seed);
    CHECK(pwrite(fd, data, bytes, 0) == (ssize_t)bytes);
    munmap(data, bytes);
    return fd;
}

/* The start of a file, followed by zeros, until the next call. */
static inline char *read_file(const char *path) {
    static char text[16 << 10];
    int fd = OK(open(path, O_RDONLY));
    memset(text, 0, sizeof text);
    OK(read(fd, text, sizeof text - 1));
    close(fd);
    return text;
}

static inline bool file_is(const char *path, const char *text) { return !strcmp(read_file(path), text); }

static inline void watch(int epoll, int fd, uint32_t events, uint64_t label) {
    OK(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){events, {.u64 = label}}));
}

/* The label of an event that is ready now, or 0. */
static inline uint64_t next_event(int epoll) {
    struct epoll_event event = {0};
    OK(epoll_wait(epoll, &event, 1, 0));
    return event.data.u64;
}

/* Takes the count from an eventfd or a timerfd. */
static inline uint64_t take_count(int fd) {
    uint64_t count;
    CHECK(read(fd, &count, sizeof count) == sizeof count);
    return count;
}

/* The name and key of objects that outlive the job. The test works them out from the token, and removes them. */
static inline char *shared_name(void) { return format("/%016lx", token); }
static inline key_t shared_key(void) { return (token & 0x7fffffff) | 1; }

/* ---- Signals ---- */

static inline sigset_t only(int number) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, number);
    return set;
}

static inline void block(int number) {
    sigset_t set = only(number);
    CHECK(pthread_sigmask(SIG_BLOCK, &set, NULL) == 0);
}

static inline bool blocked(int number) {
    sigset_t mask;
    CHECK(pthread_sigmask(SIG_BLOCK, NULL, &mask) == 0);
    return sigismember(&mask, number);
}

static inline void handle(int number, void (*handler)(int), int flags) {
    OK(sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL));
}

/* Waits for a blocked signal. */
static inline siginfo_t take_signal(int number) {
    sigset_t set = only(number);
    siginfo_t info;
    CHECK(sigwaitinfo(&set, &info) == number);
    return info;
}

static sigjmp_buf before_fault;

static inline void leave_fault(int number) { siglongjmp(before_fault, number); }

/* The signal that reading or rewriting a byte raises, or 0. */
static inline int fault_of(volatile char *byte, bool rewrite) {
    handle(SIGSEGV, leave_fault, SA_RESETHAND);
    handle(SIGBUS, leave_fault, SA_RESETHAND);
    switch (sigsetjmp(before_fault, true)) {
    case SIGSEGV:
        return SIGSEGV;
    case SIGBUS:
        return SIGBUS;
    }
    char value = *byte;
    if (rewrite)
        *byte = value;
    return 0;
}

/* ---- Threads ---- */

static inline pthread_t spawn(void *(*body)(void *), intptr_t argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, body, (void *)argument) == 0);
    return thread;
}

static inline void *join(pthread_t thread) {
    void *result;
    CHECK(pthread_join(thread, &result) == 0);
    return result;
}

/* The state letter of a process or thread. */
static inline char state_of(pid_t id) { return strrchr(read_file(format("/proc/%d/stat", id)), ')')[2]; }

/* Returns when every other thread has reached a blocking call, so that a checkpoint finds it there. */
static inline void let_threads_block(void) {
    DIR *tasks = opendir("/proc/self/task");
    CHECK(tasks);
    for (struct dirent *task; (task = readdir(tasks));) {
        pid_t id = atoi(task->d_name);
        UNTIL(!id || id == gettid() || state_of(id) == 'S');
    }
    closedir(tasks);
}

/* Returns when a thread that counts its rounds has finished another. */
static inline void await_round(atomic_long *rounds) {
    long seen = *rounds;
    UNTIL(*rounds > seen);
}

static atomic_int threads_set_up;

/* Runs `count` threads, each given its number, through all stages. Each calls `sit_out` once it is set up. */
static inline void run_threads(int count, void *(*body)(void *)) {
    pthread_t threads[count];
    for (int number = 0; number < count; number++)
        threads[number] = spawn(body, number);
    UNTIL(threads_set_up == count);
    all_stages();
    for (int number = 0; number < count; number++)
        join(threads[number]);
}

static inline void sit_out(void) {
    threads_set_up++;
    UNTIL(over);
}

struct repeater {
    void (*round)(int);
    int number;
    atomic_long rounds;
    pthread_t thread;
};

static inline void *repeat(void *argument) {
    for (struct repeater *self = argument; !over; self->rounds++)
        self->round(self->number);
    return NULL;
}

/* Has `count` threads repeat `round`, each with its number. A stage ends when each has finished another round. */
static inline void repeat_through_stages(int count, void (*round)(int)) {
    struct repeater all[count];
    long seen[count];
    for (int i = 0; i < count; i++) {
        all[i] = (struct repeater){.round = round, .number = i};
        all[i].thread = spawn(repeat, (intptr_t)&all[i]);
    }
    while (next_stage()) {
        for (int i = 0; i < count; i++)
            seen[i] = all[i].rounds;
        for (int i = 0; i < count; i++)
            UNTIL(all[i].rounds > seen[i]);
    }
    for (int i = 0; i < count; i++)
        join(all[i].thread);
}

/* ---- Processes ---- */

static inline int exit_status(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

/* Runs statements in a child process, and gives its id. */
#define IN_CHILD(...)                                                                                                  \
    ({                                                                                                                 \
        pid_t child_ = OK(fork());                                                                                     \
        if (!child_) {                                                                                                 \
            __VA_ARGS__;                                                                                               \
            _exit(0);                                                                                                  \
        }                                                                                                              \
        child_;                                                                                                        \
    })

/* A child that goes through the stages in step with its parent: `set up; while (next_step()) work; check;` */
struct worker {
    pid_t pid;
    int line;
};

static int line_to_parent;

static inline bool next_step(void) {
    put(line_to_parent, ".");
    read_fully(line_to_parent, (char *)&stage, sizeof stage);
    return stage >= 0;
}

/* Returns when the worker is set up. */
static inline struct worker hire(void (*body)(void)) {
    int line[2];
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, line));
    pid_t pid = IN_CHILD(close(line[0]); line_to_parent = line[1]; body(); put(line_to_parent, "."));
    close(line[1]);
    CHECK(yields(line[0], "."));
    return (struct worker){pid, line[0]};
}

static inline void send_step(struct worker worker, int number) {
    CHECK(write(worker.line, &number, sizeof number) == sizeof number);
    CHECK(yields(worker.line, "."));
}

/* Returns when the worker has done this stage. */
static inline void step(struct worker worker) { send_step(worker, stage); }

/* Returns when the worker has made its last checks. */
static inline void release(struct worker worker) { send_step(worker, -1); }

static inline void dismiss(struct worker worker) {
    release(worker);
    CHECK(exit_status(worker.pid) == 0);
}
