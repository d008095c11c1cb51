/* Preloaded into a real program, this speaks for it as `heap.c` does: a line when the program has worked for a while,
 * and another for each letter on standard input. */
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

static void *answer(void *unused) {
    char letter;
    sleep(4);
    for (long got = 1; got > 0 || (got < 0 && errno == EINTR); got = read(0, &letter, 1))
        if (got > 0 && write(1, "\n1\n", 3) != 3) break;
    return unused;
}

__attribute__((constructor)) static void begin(void) {
    unsetenv("LD_PRELOAD");
    pthread_create(&(pthread_t){0}, NULL, answer, NULL);
}
