/* holder: threads that keep two counts equal outside their holds, and hooks that count themselves. */
#include "stages.h"

#include <ckpt.h>

enum { THREADS = 3 };
static volatile long counts[THREADS][2];
static atomic_int hooks[3];

static void *count(void *own) {
    for (volatile long *pair = own; !over; usleep(100)) {
        ckpt_hold();
        pair[0]++;
        ckpt_hold();
        usleep(3000);
        ckpt_release();
        pair[1]++;
        ckpt_release();
    }
    return NULL;
}

static void hook(void *event) {
    for (int i = 0; i < THREADS; i++)
        CHECK(counts[i][0] == counts[i][1]);
    hooks[(long)event]++;
    CHECK(hooks[0] == hooks[1] + hooks[2] + !event);
}

int main(void) {
    pthread_t threads[THREADS];
    for (long event = 0; event < 3; event++)
        OK(ckpt_on(event, hook, (void *)event));
    for (int i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, count, (void *)counts[i]);

    /* What is mapped in the place of excluded memory is saved. */
    char *scratch = mmap(NULL, 2 * MIB, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    fill(scratch, 2 * MIB, 1);
    OK(ckpt_exclude(scratch + 1, 2 * MIB - 1));
    fill(mmap(scratch + MIB, MIB, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0), MIB, 2);

    while (next_stage()) {
        pid_t child = OK(fork());
        if (!child)
            ckpt_hold(), ckpt_release(), _exit(0);
        int status;
        CHECK(waitpid(child, &status, 0) == child && status == 0);
    }
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    CHECK(hooks[2] == 2 && holds(scratch, PAGE, 1) && holds(scratch + MIB, MIB, 2));
    for (size_t i = PAGE; i < MIB; i++)
        CHECK(!scratch[i]);
    return passed();
}
