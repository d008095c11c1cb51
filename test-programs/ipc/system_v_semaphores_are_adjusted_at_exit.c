/* Children hold semaphores with SEM_UNDO: one across an exec, and one whose adjustment SETVAL has cleared. */
#include "stages.h"
#include <sys/sem.h>

enum { TAKEN, GIVEN, MOST, CLEARED, KEPT_BY_EXEC, SEMAPHORES };
static int set;

static void add(int semaphore, int amount, int flags) { OK(semop(set, &(struct sembuf){semaphore, amount, flags}, 1)); }

static bool values_are(unsigned short wanted[SEMAPHORES]) {
    unsigned short values[SEMAPHORES];
    OK(semctl(set, 0, GETALL, values));
    return !memcmp(values, wanted, sizeof values);
}

static void borrow(void) {
    add(TAKEN, -100, SEM_UNDO);
    add(GIVEN, 7, SEM_UNDO);
    add(MOST, -32767, SEM_UNDO);
    add(CLEARED, 5, SEM_UNDO);
    while (next_step())
        add(TAKEN, -1, SEM_UNDO);
}

int main(void) {
    set = OK(semget(shared_key(), SEMAPHORES, IPC_CREAT | IPC_EXCL | 0600));
    OK(semctl(set, 0, SETALL, (unsigned short[]){1000, 1, 32767, 0, 3}));
    pid_t sleeper = IN_CHILD(add(KEPT_BY_EXEC, -3, SEM_UNDO); execlp("sleep", "sleep", "3600", NULL));
    struct worker borrower = hire(borrow);
    OK(semctl(set, CLEARED, SETVAL, 20));
    UNTIL(semctl(set, KEPT_BY_EXEC, GETVAL) == 0);
    while (next_stage()) {
        step(borrower);
        CHECK(values_are((unsigned short[]){900 - stage, 8, 0, 20, 0}));
    }
    dismiss(borrower);
    OK(kill(sleeper, SIGKILL));
    CHECK(exit_status(sleeper) == 128 + SIGKILL);
    CHECK(values_are((unsigned short[]){1000, 1, 32767, 20, 3}));
    OK(semctl(set, 0, IPC_RMID));
    return passed();
}
