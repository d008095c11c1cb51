/* Runtimes keep these open to poll them. Their size and times change, but they are no edited input. */
#include "stages.h"

int main(void) {
    int name = OK(open("/proc/self/comm", O_RDONLY)), memory = OK(open("/proc/meminfo", O_RDONLY));
    int cores = OK(open("/sys/devices/system/cpu/online", O_RDONLY));
    while (next_stage()) {
        OK(prctl(PR_SET_NAME, format("stage %d", stage)));
        CHECK(lseek(name, 0, SEEK_SET) == 0 && reads_exactly(name, format("stage %d\n", stage)));
        CHECK(lseek(memory, 0, SEEK_SET) == 0 && yields(memory, "MemTotal:"));
        CHECK(pread(cores, &(char){0}, 1, 0) == 1);
    }
    return passed();
}
