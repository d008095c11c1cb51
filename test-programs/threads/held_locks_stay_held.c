/* These locks record their owner's thread id, and each has a waiter asleep in the kernel. */
#include "stages.h"

static pthread_mutex_t recursive = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static pthread_mutex_t checked = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
static pthread_rwlock_t shared = PTHREAD_RWLOCK_INITIALIZER;

static void *lock_mutex(void *mutex) {
    CHECK(pthread_mutex_lock(mutex) == 0 && over);
    return NULL;
}

static void *lock_for_reading(void *unused) {
    CHECK(pthread_rwlock_rdlock(&shared) == 0 && over);
    return NULL;
}

int main(void) {
    CHECK(pthread_mutex_lock(&recursive) == 0 && pthread_mutex_lock(&checked) == 0);
    CHECK(pthread_rwlock_wrlock(&shared) == 0);
    pthread_t waiters[] = {spawn(lock_mutex, (intptr_t)&recursive), spawn(lock_mutex, (intptr_t)&checked),
                           spawn(lock_for_reading, 0)};
    let_threads_block();
    while (next_stage()) {
        CHECK(pthread_mutex_trylock(&recursive) == 0 && pthread_mutex_unlock(&recursive) == 0);
        CHECK(pthread_mutex_lock(&checked) == EDEADLK && pthread_rwlock_wrlock(&shared) == EDEADLK);
    }
    CHECK(pthread_mutex_unlock(&recursive) == 0 && pthread_mutex_unlock(&checked) == 0);
    CHECK(pthread_rwlock_unlock(&shared) == 0);
    for (int i = 0; i < COUNT(waiters); i++)
        join(waiters[i]);
    return passed();
}
