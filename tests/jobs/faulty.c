/* faulty: a staged program that, at the start of a stage, does what a file of that name asks for. */
#include "stages.h"

static volatile char *volatile hoarded;

__attribute__((noinline)) void stumble(void) { *(volatile int *)(long)over = 1; }

int main(void) {
    while (next_stage()) {
        if (exists("crash"))
            stumble();
        if (exists("fail"))
            return 3;
        while (exists("hoard"))
            *(hoarded = malloc(16 * MIB)) = 1;
        if (exists("swell")) {
            int file = OK(creat("disk/swollen", 0644));
            for (int i = 0; i < 80 * 256; i++)
                CHECK(write(file, (char[4096]){1}, 4096) == 4096);
        }
        /* With `deadlock`, the process waits for nothing. With `toil`, it computes and says nothing. */
        if (exists("deadlock"))
            pause();
        while (exists("toil"))
            continue;
    }
    return passed();
}
