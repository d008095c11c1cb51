/* Rank 0 calls MPI only when a gate opens, and the others wait for it in `meet`. A checkpoint that waited for rank 0
 * to make a call would therefore never end. */
#pragma once
#include "ranks.h"

/* `meet` takes rank 0's number to all. */
static inline int keep_others_waiting(void (*meet)(int *number)) {
    begin();
    for (int turn = 0, number = 0; number >= 0; turn++) {
        if (rank == 0) {
            for (int other = 1; other < ranks; other++)
                expect(1, other, 1, turn);
            number = next_stage() ? value(0, turn, 0) : -1;
        } else {
            MPI_Send(&(int){value(rank, turn, 0)}, 1, MPI_INT, 0, 1, WORLD);
        }
        meet(&number);
        CHECK(number < 0 || number == value(0, turn, 0));
    }
    return end();
}
