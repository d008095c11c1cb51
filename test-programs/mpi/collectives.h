/* Every collective, with its answer checked. The includer defines COLLECTIVE(Name, Iname, ARGUMENTS...) to call
 * one form of it and wait. */
#pragma once
#include "ranks.h"

enum { BLOCK = 50, MOST_RANKS = 4 };

static int in[MOST_RANKS * BLOCK], out[MOST_RANKS * BLOCK];
static int counts[MOST_RANKS], places[MOST_RANKS], byte_places[MOST_RANKS];
static MPI_Datatype types[MOST_RANKS];

static int *block_of(int *data, int owner) { return data + owner * BLOCK; }

/* The input is a block for each rank. In place, `own` says which block of the output holds the first, or is -1 for
 * all. Returns the send buffer. */
static const void *prepare(bool in_place, int own) {
    memset(out, 0, sizeof out);
    for (int to = 0; to < ranks; to++)
        compose(block_of(in, to), BLOCK, rank, rounds + to);
    if (!in_place)
        return in;
    own < 0 ? memcpy(out, in, sizeof in) : memcpy(block_of(out, own), in, BLOCK * sizeof *in);
    return MPI_IN_PLACE;
}

static bool has_each_ranks_block(int number) {
    for (int from = 0; from < ranks; from++)
        if (!reads(block_of(out, from), BLOCK, from, rounds + number))
            return false;
    return true;
}

static bool has_sum(int owners, int number) {
    for (int i = 0; i < BLOCK; i++)
        if (out[i] != sum_of_values(owners, rounds + number, i))
            return false;
    return true;
}

static void rooted(bool in_place) {
    int root = rounds / 2 % ranks;
    bool here = rank == root;
    prepare(false, 0);
    COLLECTIVE(Bcast, Ibcast, in, BLOCK, MPI_INT, root, WORLD);
    CHECK(reads(in, BLOCK, root, rounds));
    const void *from = prepare(in_place && here, rank);
    COLLECTIVE(Gather, Igather, from, BLOCK, MPI_INT, out, BLOCK, MPI_INT, root, WORLD);
    CHECK(!here || has_each_ranks_block(0));
    from = prepare(in_place && here, rank);
    COLLECTIVE(Gatherv, Igatherv, from, BLOCK, MPI_INT, out, counts, places, MPI_INT, root, WORLD);
    CHECK(!here || has_each_ranks_block(0));
    from = prepare(in_place && here, 0);
    COLLECTIVE(Reduce, Ireduce, from, out, BLOCK, MPI_INT, MPI_SUM, root, WORLD);
    CHECK(!here || has_sum(ranks, 0));

    void *to = in_place && here ? MPI_IN_PLACE : out;
    int *result = in_place && here ? block_of(in, rank) : out;
    prepare(false, 0);
    COLLECTIVE(Scatter, Iscatter, in, BLOCK, MPI_INT, to, BLOCK, MPI_INT, root, WORLD);
    CHECK(reads(result, BLOCK, root, rounds + rank));
    prepare(false, 0);
    COLLECTIVE(Scatterv, Iscatterv, in, counts, places, MPI_INT, to, BLOCK, MPI_INT, root, WORLD);
    CHECK(reads(result, BLOCK, root, rounds + rank));
}

static void all_to_all(bool in_place) {
    const void *from = prepare(in_place, rank);
    COLLECTIVE(Allgather, Iallgather, from, BLOCK, MPI_INT, out, BLOCK, MPI_INT, WORLD);
    CHECK(has_each_ranks_block(0));
    from = prepare(in_place, rank);
    COLLECTIVE(Allgatherv, Iallgatherv, from, BLOCK, MPI_INT, out, counts, places, MPI_INT, WORLD);
    CHECK(has_each_ranks_block(0));
    from = prepare(in_place, -1);
    COLLECTIVE(Alltoall, Ialltoall, from, BLOCK, MPI_INT, out, BLOCK, MPI_INT, WORLD);
    CHECK(has_each_ranks_block(rank));
    from = prepare(in_place, -1);
    COLLECTIVE(Alltoallv, Ialltoallv, from, counts, places, MPI_INT, out, counts, places, MPI_INT, WORLD);
    CHECK(has_each_ranks_block(rank));
    from = prepare(in_place, -1);
    COLLECTIVE(Alltoallw, Ialltoallw, from, counts, byte_places, types, out, counts, byte_places, types, WORLD);
    CHECK(has_each_ranks_block(rank));
}

static void reductions(bool in_place) {
    const void *from = prepare(in_place, 0);
    COLLECTIVE(Allreduce, Iallreduce, from, out, BLOCK, MPI_INT, MPI_SUM, WORLD);
    CHECK(has_sum(ranks, 0));
    from = prepare(in_place, -1);
    COLLECTIVE(Reduce_scatter, Ireduce_scatter, from, out, counts, MPI_INT, MPI_SUM, WORLD);
    CHECK(has_sum(ranks, rank));
    from = prepare(in_place, -1);
    COLLECTIVE(Reduce_scatter_block, Ireduce_scatter_block, from, out, BLOCK, MPI_INT, MPI_SUM, WORLD);
    CHECK(has_sum(ranks, rank));
    from = prepare(in_place, 0);
    COLLECTIVE(Scan, Iscan, from, out, BLOCK, MPI_INT, MPI_SUM, WORLD);
    CHECK(has_sum(rank + 1, 0));
    from = prepare(in_place, 0);
    COLLECTIVE(Exscan, Iexscan, from, out, BLOCK, MPI_INT, MPI_SUM, WORLD);
    CHECK(rank == 0 || has_sum(rank, 0));
}

static void every_collective(void) {
    CHECK(ranks <= MOST_RANKS);
    for (int i = 0; i < ranks; i++) {
        counts[i] = BLOCK;
        places[i] = i * BLOCK;
        byte_places[i] = places[i] * sizeof(int);
        types[i] = MPI_INT;
    }
    for (int in_place = 0; in_place < 2; in_place++) {
        rooted(in_place);
        all_to_all(in_place);
        reductions(in_place);
        COLLECTIVE(Barrier, Ibarrier, WORLD);
    }
}
