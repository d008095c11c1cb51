/* At each stage the child finds the segment by name, and writes what the parent's old mapping shows. */
#include "stages.h"

static void write_by_name(void) {
    while (next_step()) {
        int fd = OK(shm_open(shared_name(), O_RDWR, 0));
        fill(map(MIB, READ_WRITE, MAP_SHARED, fd), MIB, stage);
        close(fd);
    }
}

int main(void) {
    struct worker child = hire(write_by_name);
    int fd = OK(shm_open(shared_name(), O_RDWR | O_CREAT | O_EXCL, 0600));
    OK(ftruncate(fd, MIB));
    char *memory = map(MIB, READ_WRITE, MAP_SHARED, fd);
    close(fd);
    fill(memory, MIB, 0);
    while (next_stage()) {
        CHECK(holds(memory, MIB, stage - 1));
        step(child);
        CHECK(holds(memory, MIB, stage));
    }
    dismiss(child);
    OK(shm_unlink(shared_name()));
    return passed();
}
