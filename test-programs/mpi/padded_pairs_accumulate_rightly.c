/* Arrays of a predefined type with padding, in memory that the library would have allocated. */
#include "ranks.h"

enum { PAIRS = 7 };
static struct pair {
    double value;
    int index;
} *own, sent[PAIRS], found[PAIRS];
static MPI_Win window;

static void exchange(void) {
    for (int i = 0; i < PAIRS; i++)
        sent[i] = (struct pair){rounds + i, rank};
    MPI_Win_fence(0, window);
    MPI_Accumulate(sent, PAIRS, MPI_DOUBLE_INT, right, 0, PAIRS, MPI_DOUBLE_INT, MPI_REPLACE, window);
    MPI_Win_fence(0, window);
    MPI_Get_accumulate(sent, PAIRS, MPI_DOUBLE_INT, found, PAIRS, MPI_DOUBLE_INT, right, 0, PAIRS, MPI_DOUBLE_INT,
                       MPI_NO_OP, window);
    MPI_Win_fence(0, window);
    for (int i = 0; i < PAIRS; i++) {
        CHECK(own[i].value == rounds + i && own[i].index == left);
        CHECK(found[i].value == rounds + i && found[i].index == rank);
    }
}

int main(void) {
    begin();
    MPI_Win_allocate(sizeof sent, sizeof *own, MPI_INFO_NULL, WORLD, &own, &window);
    run_rounds(exchange);
    MPI_Win_free(&window);
    return end();
}
