/* Checkpoints find threads half made and half gone, joined and detached. */
#include "stages.h"
#include <semaphore.h>

static sem_t detached_ran;

static void *echo(void *argument) { return argument; }

static void *nest(void *argument) { return join(spawn(echo, (intptr_t)argument)); }

static void *report(void *unused) {
    OK(sem_post(&detached_ran));
    return NULL;
}

static void churn(int detach) {
    if (detach) {
        CHECK(pthread_detach(spawn(report, 0)) == 0);
        OK(sem_wait(&detached_ran));
    } else {
        CHECK(join(spawn(nest, token)) == (void *)token);
    }
}

int main(void) {
    OK(sem_init(&detached_ran, 0, 0));
    repeat_through_stages(2, churn);
    return passed();
}
