/* One child leads a group, one has joined that group, and one leads a session with a child of its own. */
#include "stages.h"

/* The group and session that the job is started in are not its own: after a restart they are the restart's. */
static pid_t leader, outer_group, outer_session;

static void keep_ids(void) {
    pid_t self = getpid(), parent = getppid(), group = getpgrp(), session = getsid(0);
    while (next_step()) {
        CHECK(getpid() == self && getppid() == parent);
        CHECK((group == outer_group || getpgrp() == group) && (session == outer_session || getsid(0) == session));
    }
}

static void join_group(void) {
    OK(setpgid(0, leader));
    block(SIGUSR1);
    keep_ids();
    take_signal(SIGUSR1);
}

static void lead_session(void) {
    OK(setsid());
    struct worker child = hire(keep_ids);
    while (next_step()) {
        step(child);
        CHECK(getsid(child.pid) == getpid());
    }
    dismiss(child);
}

int main(void) {
    outer_group = getpgrp();
    outer_session = getsid(0);
    struct worker first = hire(join_group);
    leader = first.pid;
    struct worker workers[] = {first, hire(join_group), hire(lead_session), hire(keep_ids)};
    while (next_stage())
        for (int i = 0; i < COUNT(workers); i++)
            step(workers[i]);
    CHECK(getpgid(workers[1].pid) == leader && getpgid(workers[3].pid) == getpgrp());
    OK(killpg(leader, SIGUSR1));
    for (int i = 0; i < COUNT(workers); i++)
        dismiss(workers[i]);
    return passed();
}
