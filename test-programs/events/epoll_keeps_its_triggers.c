/* A level keeps reporting, an edge that has not been reported yet is reported once, and a spent one-shot is silent,
 * even about a hang-up. */
#include "stages.h"

enum mode { LEVEL, EDGE, ONE_SHOT, MODES };

int main(void) {
    uint32_t flags[MODES] = {0, EPOLLET, EPOLLONESHOT};
    int sets[MODES], ends[2];
    OK(pipe(ends));
    for (int mode = 0; mode < MODES; mode++)
        watch(sets[mode] = OK(epoll_create1(0)), ends[0], EPOLLIN | flags[mode], noise(mode));
    put(ends[1], "x");
    CHECK(next_event(sets[ONE_SHOT]) == noise(ONE_SHOT));
    int pair[2], drained[2];
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
    watch(sets[ONE_SHOT], pair[0], EPOLLOUT | EPOLLONESHOT, 1);
    CHECK(next_event(sets[ONE_SHOT]) == 1);
    OK(pipe(drained));
    put(drained[1], "x");
    watch(sets[ONE_SHOT], drained[0], EPOLLIN | EPOLLONESHOT, 2);
    CHECK(next_event(sets[ONE_SHOT]) == 2 && yields(drained[0], "x"));
    while (next_stage()) {
        CHECK(next_event(sets[LEVEL]) == noise(LEVEL) && next_event(sets[LEVEL]) == noise(LEVEL));
        CHECK(next_event(sets[EDGE]) == noise(EDGE) && !next_event(sets[EDGE]));
        CHECK(!next_event(sets[ONE_SHOT]));
        CHECK(yields(ends[0], "x"));
        put(ends[1], "x");
    }
    close(pair[1]);
    put(drained[1], "x");
    CHECK(!next_event(sets[ONE_SHOT]));
    OK(epoll_ctl(sets[ONE_SHOT], EPOLL_CTL_MOD, ends[0], &(struct epoll_event){EPOLLIN, {.u64 = 7}}));
    CHECK(next_event(sets[ONE_SHOT]) == 7);
    return passed();
}
