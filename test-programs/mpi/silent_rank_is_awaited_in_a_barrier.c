#include "silent.h"

static void meet(int *number) {
    MPI_Barrier(WORLD);
    /* Nobody leaves a barrier before rank 0 has come, which it does only at an open gate. */
    static int passages;
    CHECK(exists(format("gate%d", ++passages)) || exists("finish"));
    MPI_Bcast(number, 1, MPI_INT, 0, WORLD);
}

int main(void) { return keep_others_waiting(meet); }
