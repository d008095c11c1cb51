#include "ranks.h"

static MPI_Comm line, ring;
static int got[2], late_sent, late_got;
static MPI_Request current, pending;

/* The ends of the line have no neighbour on one side, which leaves that slot alone. */
static void check_line(int index_from_below, int index_from_above) {
    CHECK(got[0] == (rank == 0 ? -1 : value(rank - 1, rounds, index_from_below)));
    CHECK(got[1] == (rank == ranks - 1 ? -1 : value(rank + 1, rounds, index_from_above)));
    got[0] = got[1] = -1;
}

#define BOTH_FORMS(name, from_below, ...)                                                                              \
    MPI_Neighbor_##name(__VA_ARGS__, line);                                                                            \
    check_line(from_below, 0);                                                                                         \
    MPI_Ineighbor_##name(__VA_ARGS__, line, &current);                                                                 \
    dawdle();                                                                                                          \
    await(&current);                                                                                                   \
    check_line(from_below, 0)

static void exchange(void) {
    int sent[2], counts[] = {1, 1}, places[] = {0, 1};
    MPI_Aint byte_places[] = {0, sizeof(int)};
    MPI_Datatype types[] = {MPI_INT, MPI_INT};
    compose(sent, 2, rank, rounds);
    got[0] = got[1] = -1;
    BOTH_FORMS(allgather, 0, sent, 1, MPI_INT, got, 1, MPI_INT);
    BOTH_FORMS(allgatherv, 0, sent, 1, MPI_INT, got, counts, places, MPI_INT);
    BOTH_FORMS(alltoall, 1, sent, 1, MPI_INT, got, 1, MPI_INT);
    BOTH_FORMS(alltoallv, 1, sent, counts, places, MPI_INT, got, counts, places, MPI_INT);
    BOTH_FORMS(alltoallw, 1, sent, counts, byte_places, types, got, counts, byte_places, types);
}

static void leave(void) {
    MPI_Ineighbor_allgather(compose(&late_sent, 1, rank, stage), 1, MPI_INT, &late_got, 1, MPI_INT, ring, &pending);
}

static void collect(void) {
    await(&pending);
    CHECK(reads(&late_got, 1, left, left_in));
}

int main(void) {
    begin();
    MPI_Cart_create(WORLD, 1, &ranks, (int[]){false}, false, &line);
    MPI_Dist_graph_create_adjacent(WORLD, 1, &left, (int[]){1}, 1, &right, (int[]){1}, MPI_INFO_NULL, false, &ring);
    run_stages(leave, exchange, collect);
    return end();
}
