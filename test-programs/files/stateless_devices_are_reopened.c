/* A private mapping of /dev/zero is ordinary memory under a device's name. */
#include "stages.h"

int main(void) {
    int null = OK(open("/dev/null", O_RDWR)), zero = OK(open("/dev/zero", O_RDONLY));
    int full = OK(open("/dev/full", O_WRONLY)), random = OK(open("/dev/urandom", O_RDONLY));
    char *memory = map(PAGE, READ_WRITE, MAP_PRIVATE, zero), got[64];
    fill(memory, PAGE, 1);
    while (next_stage()) {
        put(null, "lost");
        CHECK(reads_exactly(null, "") && holds(memory, PAGE, 1));
        CHECK(read(random, got, sizeof got) == sizeof got && !all_zero(got, sizeof got));
        CHECK(read(zero, got, sizeof got) == sizeof got && all_zero(got, sizeof got));
        FAILS(write(full, "x", 1), ENOSPC);
    }
    return passed();
}
