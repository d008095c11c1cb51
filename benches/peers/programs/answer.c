/* Preloaded into a real program, this speaks for it as `heap.c` does: a line when the program has worked for a while,
 * and another for each letter on standard input. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <unistd.h>

static void *answer(void *unused) {
    char letter;
    sleep(4);
    for (long got = 1; got > 0 || (got < 0 && errno == EINTR); got = read(0, &letter, 1))
        if (got > 0 && write(1, "\n1\n", 3) != 3) break;
    return unused;
}

typedef int Main(int, char **, char **);
static Main *programs_main;

/* DMTCP crashes if a thread is made before its constructors have run. */
static int begin(int count, char **words, char **variables) {
    pthread_create(&(pthread_t){0}, NULL, answer, NULL);
    return programs_main(count, words, variables);
}

int __libc_start_main(Main *main, int count, char **words, void *init, void *fini, void *loader_fini, void *stack) {
    __typeof__(__libc_start_main) *real = dlsym(RTLD_NEXT, "__libc_start_main");
    programs_main = main;
    return real(begin, count, words, init, fini, loader_fini, stack);
}
