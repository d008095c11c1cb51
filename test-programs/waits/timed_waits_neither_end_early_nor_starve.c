/* One thread repeats each kind of timed wait. Nothing wakes them, so each must last its whole time, and each must end
 * although checkpoints come more often than that. */
#include "stages.h"
#include <linux/futex.h>
#include <semaphore.h>

enum { MILLISECONDS = 400 };
static const double SPAN = MILLISECONDS / 1e3, ROUNDING = 0.01;
static const struct timespec span = {0, MILLISECONDS * 1000000};
static const struct timeval span_in_microseconds = {0, MILLISECONDS * 1000};
static int epoll, quiet_socket, full_socket;
static sigset_t unsent;

/* The kernel writes the time left into some of its arguments. */
#define COPY(value) ((__typeof__((void)0, value)[]){value})
#define DEADLINE(clock) COPY(timespec_of(read_clock(clock) + SPAN))

static void in_nanosleep(void) { OK(nanosleep(&span, NULL)); }
static void in_nanosleep_with_remainder(void) { OK(syscall(SYS_nanosleep, &span, COPY(span))); }
static void in_boot_time_sleep(void) { CHECK(clock_nanosleep(CLOCK_BOOTTIME, 0, &span, NULL) == 0); }
static void in_poll(void) { CHECK(poll(NULL, 0, MILLISECONDS) == 0); }
static void in_ppoll(void) { CHECK(ppoll(NULL, 0, &span, &unsent) == 0); }
static void in_select(void) { CHECK(syscall(SYS_select, 0, NULL, NULL, NULL, COPY(span_in_microseconds)) == 0); }
static void in_pselect(void) { CHECK(pselect(0, NULL, NULL, NULL, &span, &unsent) == 0); }
static void in_epoll_wait(void) { CHECK(epoll_wait(epoll, &(struct epoll_event){0}, 1, MILLISECONDS) == 0); }
static void in_epoll_pwait(void) { CHECK(epoll_pwait(epoll, &(struct epoll_event){0}, 1, MILLISECONDS, &unsent) == 0); }
#if !__GLIBC_PREREQ(2, 35)
#define epoll_pwait2(...) syscall(441, __VA_ARGS__, 8)
#endif
static void in_epoll_pwait2(void) { CHECK(epoll_pwait2(epoll, &(struct epoll_event){0}, 1, &span, NULL) == 0); }
static void in_sigtimedwait(void) { FAILS(sigtimedwait(&unsent, NULL, &span), EAGAIN); }
static void in_futex(void) { FAILS(syscall(SYS_futex, &(int){0}, FUTEX_WAIT_PRIVATE, 0, &span), ETIMEDOUT); }
static void in_read(void) { FAILS(read(quiet_socket, &(char){0}, 1), EAGAIN); }
static void in_recv(void) { FAILS(recv(quiet_socket, &(char){0}, 1, 0), EAGAIN); }

/* A restart packs the unread data more tightly, which makes some room. */
static void in_send(void) {
    while (send(full_socket, "x", 1, 0) == 1)
        continue;
    CHECK(errno == EAGAIN);
}

static void in_sleep_until(void) {
    CHECK(clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, DEADLINE(CLOCK_MONOTONIC), NULL) == 0);
}

static void in_semaphore(void) {
    sem_t empty;
    OK(sem_init(&empty, 0, 0));
    FAILS(sem_clockwait(&empty, CLOCK_MONOTONIC, DEADLINE(CLOCK_MONOTONIC)), ETIMEDOUT);
}

/* The only one on the wall clock, which also runs while the job does not. */
static void in_condition(void) {
    pthread_cond_t never = PTHREAD_COND_INITIALIZER;
    pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&mutex);
    CHECK(pthread_cond_timedwait(&never, &mutex, DEADLINE(CLOCK_REALTIME)) == ETIMEDOUT);
}

#define KIND(wait) {wait, #wait " lasts its time"}
static const struct {
    void (*wait)(void);
    const char *claim;
} kinds[] = {
    KIND(in_nanosleep),       KIND(in_nanosleep_with_remainder),
    KIND(in_boot_time_sleep), KIND(in_sleep_until),
    KIND(in_poll),            KIND(in_ppoll),
    KIND(in_select),          KIND(in_pselect),
    KIND(in_epoll_wait),      KIND(in_epoll_pwait),
    KIND(in_epoll_pwait2),    KIND(in_sigtimedwait),
    KIND(in_futex),           KIND(in_read),
    KIND(in_recv),            KIND(in_send),
    KIND(in_semaphore),       KIND(in_condition),
};

static void wait_once(int kind) {
    clockid_t clock = kinds[kind].wait == in_condition ? CLOCK_REALTIME : CLOCK_MONOTONIC;
    double began = read_clock(clock);
    kinds[kind].wait();
    if (read_clock(clock) - began < SPAN - ROUNDING)
        failed(__FILE__, __LINE__, kinds[kind].claim);
}

int main(void) {
    int pair[2];
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
    quiet_socket = full_socket = pair[0];
    OK(setsockopt(quiet_socket, SOL_SOCKET, SO_RCVTIMEO, &span_in_microseconds, sizeof span_in_microseconds));
    OK(setsockopt(full_socket, SOL_SOCKET, SO_SNDTIMEO, &span_in_microseconds, sizeof span_in_microseconds));
    for (char block[PAGE] = {0}; send(full_socket, block, sizeof block, MSG_DONTWAIT) > 0;)
        continue;
    epoll = OK(epoll_create1(0));
    unsent = only(SIGUSR1);
    repeat_through_stages(COUNT(kinds), wait_once);
    return passed();
}
