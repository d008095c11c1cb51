/* One pipe is enlarged and full, one has lost its writer and one its reader, and one is in use throughout and
 * is ready to be made asynchronous. */
#include "stages.h"

enum { CAPACITY = 256 << 10 };

int main(void) {
    int full[2], no_writer[2], no_reader[2], busy[2];
    char *data = map_noise(CAPACITY, 1);
    OK(pipe(full));
    OK(fcntl(full[1], F_SETPIPE_SZ, CAPACITY));
    CHECK(write(full[1], data, CAPACITY) == CAPACITY);
    OK(fcntl(full[1], F_SETFL, O_NONBLOCK));
    OK(pipe(no_writer));
    put(no_writer[1], "last words");
    close(no_writer[1]);
    OK(pipe(no_reader));
    close(no_reader[0]);
    handle(SIGPIPE, SIG_IGN, 0);
    OK(pipe(busy));
    put(busy[1], "0");
    OK(fcntl(busy[0], F_SETOWN, getpid()));
    OK(fcntl(busy[1], F_SETSIG, SIGUSR1));
    while (next_stage()) {
        CHECK(fcntl(busy[0], F_GETOWN) == getpid() && fcntl(busy[1], F_GETSIG) == SIGUSR1);
        CHECK(reads_exactly(busy[0], format("%d", stage - 1)));
        put(busy[1], format("%d", stage));
        FAILS(write(full[1], "x", 1), EAGAIN);
        FAILS(write(no_reader[1], "x", 1), EPIPE);
    }
    CHECK(reads_exactly(no_writer[0], "last words") && reads_exactly(no_writer[0], ""));
    CHECK(fcntl(full[0], F_GETPIPE_SZ) == CAPACITY && !(fcntl(full[0], F_GETFL) & O_NONBLOCK));
    memset(data, 0, CAPACITY);
    read_fully(full[0], data, CAPACITY);
    CHECK(holds(data, CAPACITY, 1) && !readable(full[0]));
    return passed();
}
