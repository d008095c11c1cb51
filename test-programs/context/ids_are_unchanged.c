/* The old ids are still reported, and still name the process and its threads. */
#include "stages.h"

static void *keep_id(void *unused) {
    pid_t id = gettid();
    clockid_t clock;
    cpu_set_t cores;
    block(SIGUSR1);
    sit_out();
    CHECK(gettid() == id && exists(format("/proc/self/task/%d", id)));
    OK(tgkill(getpid(), id, SIGUSR1));
    take_signal(SIGUSR1);
    CHECK(pthread_getaffinity_np(pthread_self(), sizeof cores, &cores) == 0);
    CHECK(pthread_getcpuclockid(pthread_self(), &clock) == 0 && read_clock(clock) > 0);
    return NULL;
}

int main(void) {
    pid_t process = getpid(), parent = getppid();
    uid_t user = getuid();
    gid_t group = getgid();
    block(SIGUSR2);
    run_threads(3, keep_id);
    CHECK(getpid() == process && gettid() == process && getppid() == parent);
    CHECK(getuid() == user && geteuid() == user && getgid() == group && getegid() == group);
    CHECK(stat_of(1).st_uid == user && state_of(process) == 'R');
    OK(kill(process, SIGUSR2));
    take_signal(SIGUSR2);
    return passed();
}
