/* A mapping may be longer than its file. Reading the excess raises SIGBUS, in a checkpointer too. */
#include "stages.h"

int main(void) {
    write_file("short", "text");
    int fd = OK(open("short", O_RDONLY));
    char *private = map(4 * PAGE, READ_WRITE, MAP_PRIVATE, fd), *shared = map(4 * PAGE, PROT_READ, MAP_SHARED, fd);
    private[PAGE - 1] = 'x';
    while (next_stage()) {
        CHECK(!strcmp(private, "text") && private[PAGE - 1] == 'x' && !strcmp(shared, "text"));
        CHECK(fault_of(private + PAGE, false) == SIGBUS && fault_of(shared + 3 * PAGE, false) == SIGBUS);
    }
    return passed();
}
