/* The reference heap: heap MIB
 *
 * A third smooth doubles, a third small integers, a sixth zeros and a sixth random bytes.
 *
 * Fills the heap and prints a line, then answers each letter on standard input with a line:
 *   p  only answers
 *   t  rewrites the next tenth of the heap
 *   w  rewrites a tenth every second for ten seconds; answers with the seconds spent rewriting or not running
 *   c  the same beside a busy thread on each other core; answers with the mean of all threads
 *   v  answers whether the heap holds what it should
 */
#include <errno.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { WORDS = 1 << 17, TENTHS = 10 }; /* a block is 1 MiB */

static uint64_t *heap;
static size_t blocks;
static unsigned versions[TENTHS], next_tenth;

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static uint64_t mix(uint64_t x) {
    x = (x ^ x >> 31) * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 29) * 0xd6e8feb86659fd93;
    return x ^ x >> 32;
}

static size_t first_block(unsigned tenth) { return blocks * tenth / TENTHS; }

/* The kind of data changes every 16 blocks, so each tenth holds about the same mixture. */
static void fill(uint64_t *out, size_t block, unsigned version) {
    uint64_t seed = mix(block * 1000 + version + 1);
    unsigned kind = block / 16 % 6;
    double height = 1 + (seed >> 11) * 0x1p-53, slope = 0;
    for (size_t i = 0; i < WORDS; i++) {
        if (kind < 2) {
            slope -= height * 1e-8;
            height += slope;
            memcpy(out + i, &height, sizeof height);
        } else if (kind < 4) {
            out[i] = mix(seed + i) & 0x000003ff000003ff;
        } else {
            out[i] = kind == 4 ? 0 : mix(seed + i);
        }
    }
}

static void rewrite(unsigned tenth) {
    versions[tenth]++;
    for (size_t block = first_block(tenth); block < first_block(tenth + 1); block++)
        fill(heap + block * WORDS, block, versions[tenth]);
}

static int intact(void) {
    static uint64_t wanted[WORDS];
    for (unsigned tenth = 0; tenth < TENTHS; tenth++)
        for (size_t block = first_block(tenth); block < first_block(tenth + 1); block++) {
            fill(wanted, block, versions[tenth]);
            if (memcmp(wanted, heap + block * WORDS, sizeof wanted)) return 0;
        }
    return 1;
}

static double work(void) {
    double busy = 0;
    for (unsigned tenth = 0; tenth < TENTHS; tenth++) {
        double began = now();
        rewrite(tenth);
        double last = now();
        busy += last - began;
        for (double t; last < began + 1; last = t)
            if ((t = now()) - last > 0.001) busy += t - last;
    }
    return busy;
}

static void *spin(void *lost) {
    for (double last = now(), end = last + TENTHS, t; last < end; last = t)
        if ((t = now()) - last > 0.001) *(double *)lost += t - last;
    return NULL;
}

static double crowd(void) {
    long cores = sysconf(_SC_NPROCESSORS_ONLN);
    pthread_t threads[cores];
    double lost[cores];
    for (long core = 1; core < cores; core++) lost[core] = 0, pthread_create(&threads[core], NULL, spin, &lost[core]);
    double sum = work();
    for (long core = 1; core < cores; core++) pthread_join(threads[core], NULL), sum += lost[core];
    return sum / cores;
}

/* Some checkpointers interrupt the read. */
static int next_command(void) {
    int command;
    while ((command = getchar()) == EOF && ferror(stdin) && errno == EINTR) clearerr(stdin);
    return command;
}

int main(int argc, char **argv) {
    if (argc != 2 || !(blocks = atol(argv[1])) || !(heap = malloc(blocks * WORDS * sizeof *heap))) return 2;
    for (unsigned tenth = 0; tenth < TENTHS; tenth++) rewrite(tenth);
    for (int command = 'p'; command != EOF; command = next_command()) {
        if (command == 't') rewrite(next_tenth++ % TENTHS);
        printf("%f\n", command == 'w' ? work() : command == 'c' ? crowd() : command == 'v' ? intact() : 1);
        fflush(stdout);
    }
}
