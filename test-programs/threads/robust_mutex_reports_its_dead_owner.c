/* Only the kernel, walking the dying thread's robust list, can wake the waiter. */
#include "stages.h"

static pthread_mutex_t mutex;

static void *die_holding(void *unused) {
    CHECK(pthread_mutex_lock(&mutex) == 0);
    sit_out();
    return NULL;
}

static void *inherit(void *unused) {
    CHECK(pthread_mutex_lock(&mutex) == EOWNERDEAD && over);
    CHECK(pthread_mutex_consistent(&mutex) == 0 && pthread_mutex_unlock(&mutex) == 0);
    return NULL;
}

int main(void) {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    CHECK(pthread_mutex_init(&mutex, &attributes) == 0);
    pthread_t owner = spawn(die_holding, 0);
    UNTIL(threads_set_up);
    pthread_t heir = spawn(inherit, 0);
    let_threads_block();
    all_stages();
    join(owner);
    join(heir);
    return passed();
}
