/* The descriptor limit leaves no room for a checkpointer's own, and is below a descriptor that is open. */
#include "stages.h"

int main(void) {
    struct rlimit wanted[RLIM_NLIMITS], found;
    OK(dup2(1, 100));
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, 200}));
    OK(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
    OK(setrlimit(RLIMIT_CPU, &(struct rlimit){HOUR, 2 * HOUR}));
    OK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){PAGE, MIB}));
    OK(setrlimit(RLIMIT_STACK, &(struct rlimit){MIB, 2 * MIB}));
    for (int resource = 0; resource < RLIM_NLIMITS; resource++)
        OK(getrlimit(resource, &wanted[resource]));
    while (next_stage()) {
        for (int resource = 0; resource < RLIM_NLIMITS; resource++)
            CHECK(getrlimit(resource, &found) == 0 && !memcmp(&found, &wanted[resource], sizeof found));
        OK(fcntl(100, F_GETFD));
    }
    return passed();
}
