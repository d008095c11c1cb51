/* The child maps only part of it, and sleeps on a semaphore inside it. */
#include "stages.h"
#include <semaphore.h>

int main(void) {
    char *memory = map(2 * MIB, READ_WRITE, MAP_SHARED, -1), *data = memory + MIB + PAGE;
    sem_t *request = (sem_t *)(memory + MIB), *reply = request + 1;
    OK(sem_init(request, true, 0));
    OK(sem_init(reply, true, 0));
    fill(memory, MIB, 1);
    pid_t child = IN_CHILD(OK(munmap(memory, MIB)); for (;;) {
        OK(sem_wait(request));
        fill(data, PAGE, ++stage);
        OK(sem_post(reply));
    });
    while (next_stage()) {
        OK(sem_post(request));
        OK(sem_wait(reply));
        CHECK(holds(data, PAGE, stage) && holds(memory, MIB, 1));
    }
    CHECK(kill(child, SIGTERM) == 0 && exit_status(child) == 128 + SIGTERM);
    return passed();
}
