/* A plug-in for Open MPI that has a thread-local variable. Where ckpt loads it, it checks that variable on two threads,
 * and appends to `bases` whether the FS base was the library's. */
#include <asm/prctl.h>
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static __thread volatile long mark = 0x1234567;

static void *use_mark(void *new) {
    assert(mark == 0x1234567);
    mark = (long)new;
    return (void *)mark;
}

__attribute__((constructor)) static void probe(void) {
    pthread_t thread, base;
    void *other;
    if (!getenv("CKPT_GUEST"))
        return;
    use_mark((void *)1);
    assert(pthread_create(&thread, NULL, use_mark, (void *)2) == 0 && pthread_join(thread, &other) == 0);
    assert(mark == 1 && other == (void *)2);
    assert(syscall(SYS_arch_prctl, ARCH_GET_FS, &base) == 0);
    FILE *bases = fopen("bases", "a");
    fputs(base == pthread_self() ? "switched\n" : "kept\n", bases);
    fclose(bases);
}
