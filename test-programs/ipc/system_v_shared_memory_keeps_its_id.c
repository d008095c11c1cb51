/* One segment has a key. The other is already marked for removal, and lives only through its attachments. Most of
 * that one is never touched, and takes no memory. */
#include "stages.h"
#include <sys/shm.h>

static int keyed;
static char *doomed;

static void write_both(void) {
    while (next_step()) {
        char *memory = shmat(keyed, NULL, 0);
        CHECK(memory != (void *)-1);
        fill(memory, MIB, stage);
        OK(shmdt(memory));
        fill(doomed, PAGE, stage);
    }
}

int main(void) {
    int private = OK(shmget(IPC_PRIVATE, 8 * MIB, 0600));
    doomed = shmat(private, NULL, 0);
    OK(shmctl(private, IPC_RMID, NULL));
    keyed = OK(shmget(shared_key(), MIB, IPC_CREAT | IPC_EXCL | 0600));
    struct worker child = hire(write_both);
    char *memory = shmat(keyed, NULL, 0);
    fill(memory, MIB, 0);
    fill(doomed, PAGE, 0);
    while (next_stage()) {
        CHECK(holds(memory, MIB, stage - 1) && holds(doomed, PAGE, stage - 1));
        unsigned char resident;
        CHECK(mincore(doomed + 4 * MIB, PAGE, &resident) == 0 && !(resident & 1));
        step(child);
        CHECK(holds(memory, MIB, stage) && holds(doomed, PAGE, stage) && shmget(shared_key(), 0, 0) == keyed);
    }
    dismiss(child);
    OK(shmdt(memory));
    OK(shmctl(keyed, IPC_RMID, NULL));
    return passed();
}
