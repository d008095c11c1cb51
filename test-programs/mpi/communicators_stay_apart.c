#include "ranks.h"

/* All have the same members, and some outlive the one that they were made from. */
enum { COPY, REVERSED, COPY_OF_REVERSED, CREATED, FROM_GROUP, NODE, KINDS };

static MPI_Comm comms[KINDS], alone;

static bool is_reversed(int kind) { return kind == REVERSED || kind == COPY_OF_REVERSED; }
static int place_of(int world_rank, int kind) { return is_reversed(kind) ? ranks - 1 - world_rank : world_rank; }

static void leave(void) {
    for (int kind = 0; kind < KINDS; kind++)
        MPI_Send(&(int){value(rank, stage, kind)}, 1, MPI_INT, place_of(right, kind), 0, comms[kind]);
}

static void use_and_make(void) {
    for (int kind = 0; kind < KINDS; kind++) {
        int relation, first = rank;
        MPI_Comm_compare(WORLD, comms[kind], &relation);
        CHECK(relation == (is_reversed(kind) ? MPI_SIMILAR : MPI_CONGRUENT));
        CHECK(rank_in(comms[kind]) == place_of(rank, kind) && size_of(comms[kind]) == ranks);
        MPI_Bcast(&first, 1, MPI_INT, 0, comms[kind]);
        CHECK(first == place_of(0, kind));
    }
    CHECK(size_of(alone) == 1);
    MPI_Comm passing;
    MPI_Comm_split(comms[rounds % KINDS], 0, -rank, &passing);
    dawdle();
    CHECK(rank_in(passing) == ranks - 1 - rank && MPI_Comm_f2c(MPI_Comm_c2f(passing)) == passing);
    MPI_Comm_free(&passing);
    CHECK(passing == MPI_COMM_NULL);
}

static void collect(void) {
    int got;
    for (int kind = KINDS - 1; kind >= 0; kind--) {
        MPI_Status status;
        MPI_Recv(&got, 1, MPI_INT, MPI_ANY_SOURCE, 0, comms[kind], &status);
        CHECK(got == value(left, left_in, kind) && status.MPI_SOURCE == place_of(left, kind));
    }
}

int main(void) {
    begin();
    MPI_Comm parent;
    MPI_Group group;
    MPI_Comm_dup(WORLD, &parent);
    MPI_Comm_group(parent, &group);
    MPI_Comm_dup(parent, &comms[COPY]);
    MPI_Comm_split(parent, 0, -rank, &comms[REVERSED]);
    MPI_Comm_dup(comms[REVERSED], &comms[COPY_OF_REVERSED]);
    MPI_Comm_create(parent, group, &comms[CREATED]);
    MPI_Comm_create_group(parent, group, 5, &comms[FROM_GROUP]);
    MPI_Comm_split_type(parent, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &comms[NODE]);
    MPI_Comm_split(parent, rank, 0, &alone);
    MPI_Group_free(&group);
    MPI_Comm_free(&parent);
    MPI_Fint fortran_handle = MPI_Comm_c2f(alone);
    run_stages(leave, use_and_make, collect);
    CHECK(MPI_Comm_f2c(fortran_handle) == alone);
    return end();
}
