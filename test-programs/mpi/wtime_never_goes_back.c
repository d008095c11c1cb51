#include "ranks.h"

static double first, latest;

/* Open MPI's clock counts from its first use, so a new library would begin again at zero. */
static void keep_reading(void) {
    for (int i = 0; i < 1000; i++) {
        double time = MPI_Wtime();
        CHECK(time >= latest);
        latest = time;
    }
    CHECK(MPI_Wtick() > 0);
}

static void clock_runs(void) {
    keep_reading();
    UNTIL(MPI_Wtime() > latest);
}

int main(void) {
    begin();
    first = latest = MPI_Wtime();
    run_stages(nothing, keep_reading, clock_runs);
    CHECK(latest > first);
    return end();
}
