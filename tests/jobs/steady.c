/* A large mapping stays as it is, until stages 1 and 2 each change it in every way that a program can. */
#include "stages.h"
#include <linux/io_uring.h>
#include <sys/uio.h>

enum { REGION = 2 << 20, REGIONS = 24, WAYS = 8 };

static char *memory, *expected;

static char *place(char *base, int way) { return base + (size_t)((stage - 1) * WAYS + way + 1) * REGION; }

static bool kernel_can_track(void) {
    uint64_t api[3] = {0xaa, 1 << 15};
    int fd = syscall(SYS_userfaultfd, 1);
    bool can = ioctl(fd, 0xc018aa3f, api) == 0 && prctl(PR_GET_SECCOMP) == 0;
    return close(fd), can;
}

static bool is_protected(char *page) {
    uint64_t entry;
    int map = OK(open("/proc/self/pagemap", O_RDONLY));
    CHECK(pread(map, &entry, 8, (uintptr_t)page / PAGE * 8) == 8);
    return close(map), entry >> 57 & 1;
}

static void change(void) {
    int ends[2], own = OK(open("/proc/self/mem", O_WRONLY));
    *place(memory, 0) = 1;

    OK(pipe(ends));
    put(ends[1], "\1");
    CHECK(read(ends[0], place(memory, 1), 1) == 1);
    CHECK(pwrite(own, "\1", 1, (off_t)place(memory, 2)) == 1);
    CHECK(process_vm_writev(getpid(), &(struct iovec){"\1", 1}, 1, &(struct iovec){place(memory, 3), 1}, 1, 0) == 1);
    for (int way = 0; way < 4; way++)
        *place(expected, way) = 1;

    OK(madvise(place(memory, 4), PAGE, MADV_DONTNEED));
    CHECK(*(volatile char *)place(memory, 4) == 0);
    memset(place(expected, 4), 0, PAGE);

    CHECK(mremap(place(memory, 5), REGION, REGION, MREMAP_MAYMOVE | MREMAP_FIXED, place(memory, 6)) != MAP_FAILED);
    CHECK(mmap(place(memory, 5), REGION, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED);
    memcpy(place(expected, 6), place(expected, 5), REGION);
    memset(place(memory, 5), 5, REGION), memset(place(expected, 5), 5, REGION);

    /* The kernel writes to a registered buffer behind the page tables. */
    struct io_uring_params layout = {0};
    int ring = OK(syscall(SYS_io_uring_setup, 1, &layout));
    char *queue = map(PAGE, READ_WRITE, MAP_SHARED, ring);
    struct io_uring_sqe *request = mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);
    OK(syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, &(struct iovec){place(memory, 7), PAGE}, 1));
    put(ends[1], "\1");
    *request = (struct io_uring_sqe){IORING_OP_READ_FIXED, .fd = ends[0], .addr = (long)place(memory, 7), .len = 1};
    ++*(atomic_uint *)(queue + layout.sq_off.tail);
    CHECK(syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0) == 1);
    *place(expected, 7) = 1;
    OK(syscall(SYS_io_uring_register, ring, IORING_UNREGISTER_BUFFERS, NULL, 0));
    munmap(queue, PAGE), munmap(request, PAGE), close(ring), close(own);
}

int main(void) {
    size_t bytes = (size_t)REGIONS * REGION;
    char *room = map(3 * bytes, PROT_NONE, MAP_PRIVATE, -1);
    /* The end is large enough to be tracked when the changes have cut the rest into pieces. */
    memory = room + REGION - (uintptr_t)room % REGION, bytes += 8 * REGION;
    OK(mprotect(memory, bytes, READ_WRITE));
    expected = map(bytes, READ_WRITE, MAP_SHARED, -1);
    for (size_t offset = 0; offset < bytes; offset += PAGE)
        *(uint64_t *)(memory + offset) = *(uint64_t *)(expected + offset) = noise(offset) | 2;
    while (next_stage()) {
        CHECK(is_protected(memory + bytes - PAGE) == kernel_can_track());
        change();
    }
    CHECK(memcmp(memory, expected, bytes) == 0);
    return passed();
}
