/* Spawns a copy of itself in stage 1, and talks to it from then on. */
#include "ranks.h"

static char *program;
static MPI_Comm child = MPI_COMM_NULL;

static void spawn_and_ask(void) {
    if (stage == 1)
        MPI_Comm_spawn(program, MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, WORLD, &child, MPI_ERRCODES_IGNORE);
    if (stage >= 1 && rank == 0) {
        int number = stage;
        MPI_Sendrecv_replace(&number, 1, MPI_INT, 0, 0, 0, 0, child, MPI_STATUS_IGNORE);
        CHECK(number == -stage);
    }
}

static int answer(MPI_Comm parent) {
    for (int number = 1; number;) {
        MPI_Recv(&number, 1, MPI_INT, 0, 0, parent, MPI_STATUS_IGNORE);
        if (number)
            MPI_Send(&(int){-number}, 1, MPI_INT, 0, 0, parent);
    }
    MPI_Comm_disconnect(&parent);
    return MPI_Finalize();
}

int main(int count, char **arguments) {
    MPI_Comm parent;
    MPI_Init(&count, &arguments);
    MPI_Comm_get_parent(&parent);
    if (parent != MPI_COMM_NULL)
        return answer(parent);
    program = arguments[0];
    begin();
    run_stages(spawn_and_ask, pass_along, nothing);
    if (rank == 0)
        MPI_Send(&(int){0}, 1, MPI_INT, 0, 0, child);
    MPI_Comm_disconnect(&child);
    return end();
}
