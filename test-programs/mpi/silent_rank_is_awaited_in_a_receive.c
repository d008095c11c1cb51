#include "silent.h"

static void meet(int *number) {
    if (rank != 0)
        MPI_Recv(number, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    for (int other = 1; other < ranks && rank == 0; other++)
        MPI_Send(number, 1, MPI_INT, other, 0, WORLD);
}

int main(void) { return keep_others_waiting(meet); }
