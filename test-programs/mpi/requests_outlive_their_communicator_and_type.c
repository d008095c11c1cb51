#include "ranks.h"

static int sent[LONG], got[2 * LONG];
static MPI_Request requests[2];

static void leave(void) {
    MPI_Comm comm;
    MPI_Datatype alternate;
    MPI_Comm_split(WORLD, 0, -rank, &comm);
    MPI_Type_vector(LONG, 1, 2, MPI_INT, &alternate);
    MPI_Type_commit(&alternate);
    MPI_Irecv(got, 1, alternate, MPI_ANY_SOURCE, 3, comm, &requests[0]);
    MPI_Isend(compose(sent, LONG, rank, stage), LONG, MPI_INT, ranks - 1 - right, 3, comm, &requests[1]);
    MPI_Type_free(&alternate);
    MPI_Comm_free(&comm);
}

static void collect(void) {
    MPI_Status statuses[2];
    MPI_Waitall(2, requests, statuses);
    CHECK(describes(&statuses[0], ranks - 1 - left, 3, LONG));
    for (int i = 0; i < LONG; i++)
        CHECK(got[2 * i] == value(left, left_in, i) && got[2 * i + 1] == 0);
}

int main(void) {
    begin();
    run_stages(leave, pass_along, collect);
    return end();
}
