/* Settings made with prctl, personality and /proc. A restart also grants no capability that the job did not have. */
#include "stages.h"
#include <sys/personality.h>

static unsigned long capabilities(void) {
    return strtoul(strstr(read_file("/proc/self/status"), "CapEff:") + 7, NULL, 16);
}

int main(void) {
    unsigned long own = capabilities();
    int reaper;
    OK(prctl(PR_SET_TIMERSLACK, 123456, 0, 0, 0));
    OK(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0));
    OK(prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0));
    OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    OK(personality(ADDR_NO_RANDOMIZE));
    write_file("/proc/self/oom_score_adj", "1000");
    write_file("/proc/self/coredump_filter", "0x17");
    while (next_stage()) {
        CHECK(file_is("/proc/self/oom_score_adj", "1000\n") && file_is("/proc/self/coredump_filter", "00000017\n"));
        CHECK(prctl(PR_GET_TIMERSLACK, 0, 0, 0, 0) == 123456 && prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0) == 1);
        CHECK(prctl(PR_GET_CHILD_SUBREAPER, &reaper, 0, 0, 0) == 0 && reaper);
        CHECK(prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0) == 1 && prctl(PR_GET_DUMPABLE, 0, 0, 0, 0) == 1);
        CHECK(personality(0xffffffff) == ADDR_NO_RANDOMIZE && !(capabilities() & ~own));
    }
    return passed();
}
