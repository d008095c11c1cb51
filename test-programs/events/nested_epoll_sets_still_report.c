/* Sets watch sets with higher and with lower descriptors. */
#include "stages.h"

int main(void) {
    int middle = OK(epoll_create1(0)), outer = OK(epoll_create1(0)), inner = OK(epoll_create1(0)), ends[2];
    OK(pipe(ends));
    watch(outer, middle, EPOLLIN, 1);
    watch(middle, inner, EPOLLIN, 2);
    watch(inner, ends[0], EPOLLIN, 3);
    while (next_stage()) {
        CHECK(!next_event(outer));
        put(ends[1], "x");
        CHECK(next_event(outer) == 1 && next_event(middle) == 2 && next_event(inner) == 3);
        CHECK(yields(ends[0], "x"));
    }
    return passed();
}
