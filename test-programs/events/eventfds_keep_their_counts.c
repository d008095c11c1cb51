/* A count beyond 32 bits, a semaphore, and an empty one. */
#include "stages.h"
#include <sys/eventfd.h>

int main(void) {
    const uint64_t large = 1UL << 50;
    int counter = OK(eventfd(0, 0)), semaphore = OK(eventfd(100, EFD_SEMAPHORE | EFD_NONBLOCK));
    int empty = OK(eventfd(0, EFD_NONBLOCK)), same_counter = OK(dup(counter));
    OK(eventfd_write(counter, large));
    while (next_stage()) {
        OK(eventfd_write(same_counter, 1));
        CHECK(take_count(semaphore) == 1);
        FAILS(eventfd_read(empty, &(eventfd_t){0}), EAGAIN);
    }
    CHECK(take_count(counter) == large + stage);
    for (int left = 100 - stage; left; left--)
        CHECK(take_count(semaphore) == 1);
    CHECK(!readable(semaphore));
    return passed();
}
