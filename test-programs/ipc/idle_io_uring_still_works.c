/* The ring has been used, so its counters are not those of a new one. */
#include "stages.h"
#include <linux/io_uring.h>

static char *map_ring(int ring, size_t bytes, off_t part) {
    char *start = mmap(NULL, bytes, READ_WRITE, MAP_SHARED, ring, part);
    CHECK(start != MAP_FAILED);
    return start;
}

int main(void) {
    struct io_uring_params layout = {0};
    int ring = OK(syscall(SYS_io_uring_setup, 4, &layout));
    char *requests = map_ring(ring, PAGE, IORING_OFF_SQ_RING), *results = map_ring(ring, PAGE, IORING_OFF_CQ_RING);
    struct io_uring_sqe *entry = (void *)map_ring(ring, PAGE, IORING_OFF_SQES);
    struct io_uring_cqe *completions = (void *)(results + layout.cq_off.cqes);
    atomic_uint *submitted = (void *)(requests + layout.sq_off.tail), *seen = (void *)(results + layout.cq_off.head);
    do {
        /* The index array is all zeros, so every slot names the first entry. */
        *entry = (struct io_uring_sqe){.opcode = IORING_OP_NOP, .user_data = noise(stage)};
        ++*submitted;
        CHECK(syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0) == 1);
        CHECK(completions[*seen % layout.cq_entries].user_data == noise(stage));
        ++*seen;
    } while (next_stage());
    return passed();
}
