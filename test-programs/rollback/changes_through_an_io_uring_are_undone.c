/* Each request fails if a lost stage's work is still there. One ring lasts, and finds requests through indexes in
 * reverse; the other is new in each stage, and has no indexes where the kernel can do without. */
#include "stages.h"
#include <linux/io_uring.h>

/* Older headers lack these. */
enum { OPENAT = 18, RENAMEAT = 35, UNLINKAT, MKDIRAT, NO_INDEXES = 1 << 16, PLACES = 4 };

struct ring {
    struct io_uring_params layout;
    int fd;
    char *rings;
    struct io_uring_sqe *requests;
};

static struct ring make_ring(unsigned flags) {
    struct ring ring = {.layout.flags = flags};
    if ((ring.fd = syscall(SYS_io_uring_setup, PLACES, &ring.layout)) < 0 && flags)
        return make_ring(0);
    ring.rings = map(PAGE, READ_WRITE, MAP_SHARED, OK(ring.fd));
    ring.requests = mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, ring.fd, IORING_OFF_SQES);
    return ring;
}

static int submit(struct ring *ring, int operation, const char *path, const char *other, int length, int flags) {
    unsigned *tail = (void *)(ring->rings + ring->layout.sq_off.tail), turn = *tail % PLACES, place = turn;
    if (!(ring->layout.flags & NO_INDEXES))
        place = ((unsigned *)(ring->rings + ring->layout.sq_off.array))[turn] = PLACES - 1 - turn;
    ring->requests[place] = (struct io_uring_sqe){
        .opcode = operation, .fd = AT_FDCWD, .addr = (long)path, .off = (long)other, .len = length, .rw_flags = flags};
    ++*tail;
    CHECK(syscall(SYS_io_uring_enter, ring->fd, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0) == 1);
    unsigned *seen = (void *)(ring->rings + ring->layout.cq_off.head);
    struct io_uring_cqe *completions = (void *)(ring->rings + ring->layout.cq_off.cqes);
    return OK(completions[(*seen)++ % ring->layout.cq_entries].res);
}

int main(void) {
    struct ring lasting = make_ring(0);
    while (next_stage()) {
        struct ring brief = make_ring(NO_INDEXES);
        submit(&brief, MKDIRAT, format("step%d", stage), NULL, 0700, 0);
        int fd = submit(&brief, OPENAT, format("new%d", stage), NULL, 0600, O_WRONLY | O_CREAT | O_EXCL);
        put(fd, format("%d", stage));
        close(fd);
        CHECK(stage == 1 ? !exists("result") : file_is("result", format("%d", stage - 1)));
        submit(&lasting, RENAMEAT, format("new%d", stage), "result", AT_FDCWD, 0);
        if (stage > 1)
            submit(&lasting, UNLINKAT, format("step%d", stage - 1), NULL, 0, AT_REMOVEDIR);
        munmap(brief.rings, PAGE), munmap(brief.requests, PAGE), close(brief.fd);
    }
    return passed();
}
