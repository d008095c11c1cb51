/* A thread waits in semop throughout, a call that the kernel never restarts by itself. */
#include "stages.h"
#include <sys/sem.h>

enum { COUNTER, GATE, SEMAPHORES };
static int set;

static void add(int semaphore, int amount) { OK(semop(set, &(struct sembuf){semaphore, amount, 0}, 1)); }

static bool has_been_used(void) {
    struct semid_ds status;
    return semctl(set, 0, IPC_STAT, &status) == 0 && status.sem_otime;
}

static void *wait_at_gate(void *unused) {
    add(GATE, -1);
    CHECK(over);
    return NULL;
}

int main(void) {
    set = OK(semget(shared_key(), SEMAPHORES, IPC_CREAT | IPC_EXCL | 0600));
    add(COUNTER, 100);
    pthread_t waiter = spawn(wait_at_gate, 0);
    let_threads_block();
    while (next_stage()) {
        CHECK(has_been_used());
        add(COUNTER, 1);
        CHECK(semctl(set, COUNTER, GETVAL) == 100 + stage && semget(shared_key(), 0, 0) == set);
    }
    add(GATE, 1);
    join(waiter);
    OK(semctl(set, 0, IPC_RMID));
    return passed();
}
