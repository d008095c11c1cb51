/* Files are changed without libc, as rustix does. Each call fails if a lost stage's work is still there.
 * With an argument, or as a library, it does the work of that one stage. */
#include "stages.h"

static inline long own_call(long number, long first, long second, long third) {
    __asm__ volatile("syscall" : "+a"(number) : "D"(first), "S"(second), "d"(third) : "rcx", "r11", "memory");
    return number;
}

/* Its number is not known, and it starts with short instructions. */
__attribute__((noipa)) static long any_call(long number, long first, long second) {
    return own_call(number, first, second, 0);
}

/* The last instruction before the call is relative, and the flags and the red zone are in use across it. */
__attribute__((noipa)) static bool make_and_compare(long fd) {
    static const char name[] = "made";
    long result, kept[4] = {0};
    bool carried;
    __asm__ volatile("movq $7, %1; mov %3, %%eax; stc; lea %4, %%rsi; syscall"
                     : "=&a"(result), "=m"(kept[3]), "=@ccc"(carried)
                     : "i"(SYS_mkdirat), "m"(name), "D"(fd), "d"(0700)
                     : "rsi", "rcx", "r11", "memory");
    return result == 0 && carried && ((volatile long *)kept)[3] == 7;
}

void work(int step) {
    stage = step;
    CHECK(own_call(SYS_mkdir, (long)format("step%d", step), 0700, 0) == 0);
    int folder = OK(open(format("step%d", step), O_RDONLY));
    CHECK(make_and_compare(folder));
    close(folder);
    int fd = own_call(SYS_open, (long)format("new%d", step), O_WRONLY | O_CREAT | O_EXCL, 0600);
    put(fd, format("%d", step));
    close(fd);
    CHECK(step == 1 ? !exists("result") : file_is("result", format("%d", step - 1)));
    CHECK(any_call(SYS_rename, (long)format("new%d", step), (long)"result") == 0);
}

int main(int argc, char **argv) {
    if (argc > 1)
        return work(atoi(argv[1])), 0;
    while (next_stage())
        work(stage);
    return passed();
}
