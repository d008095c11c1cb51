#include "silent.h"

static void meet(int *number) { MPI_Bcast(number, 1, MPI_INT, 0, WORLD); }

int main(void) { return keep_others_waiting(meet); }
