/* caller: ranks that come to `ckpt_checkpoint` at different times, with a message on its way. */
#include "ranks.h"

#include <ckpt.h>

int main(int count, char **arguments) {
    int outcomes[3], word;
    MPI_Request request;
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    for (int call = 0; call < 2; call++) {
        MPI_Isend(&call, 1, MPI_INT, (rank + 1) % ranks, 0, WORLD, &request);
        usleep(200000 * rank);
        int outcome = ckpt_checkpoint();
        MPI_Recv(&word, 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD, MPI_STATUS_IGNORE);
        await(&request);
        CHECK(word == call);
        MPI_Gather(&outcome, 1, MPI_INT, outcomes, 1, MPI_INT, 0, WORLD);
        if (rank == 0)
            dprintf(1, "%d%d%d\n", outcomes[0], outcomes[1], outcomes[2]);
    }
    MPI_Finalize();
}
