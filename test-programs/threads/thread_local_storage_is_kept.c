/* Variables, keys and errno stay each thread's own, and destructors still run. */
#include "stages.h"

enum { THREADS = 4 };
static __thread char mine[PAGE];
static pthread_key_t key;
static atomic_int destroyed;

static void destroy(void *value) { destroyed += value == mine; }

static void *keep(void *argument) {
    int number = (intptr_t)argument;
    fill(mine, sizeof mine, number);
    CHECK(pthread_setspecific(key, mine) == 0);
    errno = 1000 + number;
    sit_out();
    CHECK(errno == 1000 + number && holds(mine, sizeof mine, number) && pthread_getspecific(key) == mine);
    return NULL;
}

int main(void) {
    CHECK(pthread_key_create(&key, destroy) == 0);
    run_threads(THREADS, keep);
    CHECK(destroyed == THREADS && all_zero(mine, sizeof mine));
    return passed();
}
