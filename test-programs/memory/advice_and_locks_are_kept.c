/* Each range keeps its flags, gains none, and keeps its data, even where a fork would not copy it. */
#include "stages.h"

static const size_t SIZE = 16 * PAGE;

/* The kernel's flags for the mapping at an address, without those that tell only how its pages are accounted. */
static unsigned flags_at(const char *address) {
    static const char *const names[] = {" dc", " wf", " dd", " hg", " nh", " sr", " rr", " lo"};
    FILE *smaps = fopen("/proc/self/smaps", "r");
    char line[512];
    bool inside = false;
    unsigned flags = 0;
    for (uintptr_t start, end; fgets(line, sizeof line, smaps);) {
        if (sscanf(line, "%lx-%lx", &start, &end) == 2)
            inside = start <= (uintptr_t)address && (uintptr_t)address < end;
        if (inside && !strncmp(line, "VmFlags:", 8))
            for (int i = 0; i < COUNT(names); i++)
                flags |= !!strstr(line, names[i]) << i;
    }
    fclose(smaps);
    return flags;
}

int main(void) {
    enum { LOCKED = -1 };
    int advice[] = {MADV_NORMAL,     MADV_DONTFORK,   MADV_WIPEONFORK, MADV_DONTDUMP, MADV_HUGEPAGE,
                    MADV_NOHUGEPAGE, MADV_SEQUENTIAL, MADV_RANDOM,     LOCKED};
    char *ranges[COUNT(advice)];
    unsigned flags[COUNT(advice)];
    for (int i = 0; i < COUNT(advice); i++) {
        ranges[i] = map_noise(SIZE, i);
        OK(advice[i] == LOCKED ? mlock(ranges[i], SIZE) : madvise(ranges[i], SIZE, advice[i]));
        flags[i] = flags_at(ranges[i]);
        CHECK(!flags[i] == (advice[i] == MADV_NORMAL));
    }
    while (next_stage())
        for (int i = 0; i < COUNT(advice); i++)
            CHECK(flags_at(ranges[i]) == flags[i] && holds(ranges[i], SIZE, i));
    return passed();
}
