/* The kernel looks the owner up by the id in the lock word, so the owner must exist before its waiters wait again. */
#include "stages.h"

static pthread_mutex_t mutex;

static void *contend(void *argument) {
    bool owner = (intptr_t)argument;
    CHECK(pthread_mutex_lock(&mutex) == 0);
    if (owner)
        sit_out();
    CHECK(over && pthread_mutex_unlock(&mutex) == 0);
    return NULL;
}

static void *contend_once_owned(void *unused) {
    UNTIL(threads_set_up);
    return contend((void *)false);
}

int main(void) {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setprotocol(&attributes, PTHREAD_PRIO_INHERIT);
    CHECK(pthread_mutex_init(&mutex, &attributes) == 0);
    pthread_t older = spawn(contend_once_owned, 0), owner = spawn(contend, true);
    pthread_t younger = spawn(contend_once_owned, 0);
    UNTIL(threads_set_up);
    while (next_stage())
        CHECK(pthread_mutex_trylock(&mutex) == EBUSY);
    join(older);
    join(owner);
    join(younger);
    return passed();
}
