/* A writer that opens it by name after a restart reaches the same reader. A FIFO that has had no writer is not
 * hung up. */
#include "stages.h"

static void send_stage(void) {
    int writer = OK(open("fifo", O_WRONLY | O_NONBLOCK));
    put(writer, format("%d", stage));
    close(writer);
}

int main(void) {
    OK(mkfifo("fifo", 0600));
    int reader = OK(open("fifo", O_RDONLY | O_NONBLOCK));
    OK(mkfifo("unused", 0600));
    int early = OK(open("unused", O_RDONLY | O_NONBLOCK));
    send_stage();
    while (next_stage()) {
        CHECK(!readable(early));
        CHECK(reads_exactly(reader, format("%d", stage - 1)) && reads_exactly(reader, ""));
        send_stage();
    }
    close(OK(open("unused", O_WRONLY)));
    CHECK(readable(early));
    return passed();
}
