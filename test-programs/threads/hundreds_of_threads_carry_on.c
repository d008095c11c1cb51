/* All meet at a barrier in each stage, with their own data on their stacks. */
#include "stages.h"

enum { THREADS = 400 };
static pthread_barrier_t begin, end;

static void *work(void *number) {
    char mine[256];
    for (;;) {
        fill(mine, sizeof mine, (intptr_t)number);
        pthread_barrier_wait(&end);
        pthread_barrier_wait(&begin);
        CHECK(holds(mine, sizeof mine, (intptr_t)number));
        if (over)
            return number;
    }
}

int main(void) {
    pthread_t threads[THREADS];
    pthread_barrier_init(&begin, NULL, THREADS + 1);
    pthread_barrier_init(&end, NULL, THREADS + 1);
    for (int i = 0; i < THREADS; i++)
        threads[i] = spawn(work, i);
    while (!over) {
        pthread_barrier_wait(&end);
        next_stage();
        pthread_barrier_wait(&begin);
    }
    for (intptr_t i = 0; i < THREADS; i++)
        CHECK(join(threads[i]) == (void *)i);
    return passed();
}
