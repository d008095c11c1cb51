/* A registration lasts as long as its open file, even once its descriptor number means something else. */
#include "stages.h"

int main(void) {
    int set = OK(epoll_create1(0)), ends[2];
    OK(pipe(ends));
    watch(set, ends[0], EPOLLIN, token);
    int moved = OK(dup(ends[0]));
    OK(dup2(ends[1], ends[0]));
    while (next_stage()) {
        CHECK(!next_event(set));
        put(ends[1], "x");
        CHECK(next_event(set) == token && yields(moved, "x"));
    }
    return passed();
}
