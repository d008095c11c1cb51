/* Stages for MPI programs, which work without pause so that a checkpoint finds their ranks anywhere:
 *
 *     begin();  set up;  run_stages(leave, round, collect);  check;  return end();
 *
 * `round` is repeated throughout. What `leave` starts, `collect` completes only in the next stage, so every
 * checkpoint is sure to find it pending. Rank 0 watches the gates and writes `out`, or with FORWARD set in its
 * environment, the standard output that the launcher forwards. */
#pragma once
#include "stages.h"

#include <mpi.h>

#define WORLD MPI_COMM_WORLD

/* Lengths in ints: sent inline, sent eagerly, and too long to leave before it is received. */
enum { SHORT = 3, MEDIUM = 700, LONG = 40000 };
static const int lengths[] = {SHORT, MEDIUM, LONG};

/* `left` and `right` are the neighbours in a ring. */
static int rank, ranks, left, right;
static int rounds;
static MPI_Comm steering;

/* A number below 2^20 that every rank of this run, and of no other, can work out. */
static inline int value(int owner, int key, int index) {
    uint64_t mixed = token + ((uint64_t)owner << 56) + ((uint64_t)key << 24) + index;
    for (int pass = 0; pass < 2; pass++) {
        mixed *= 0xd1342543de82ef95;
        mixed ^= mixed >> 31;
    }
    return mixed >> 44;
}

static inline int sum_of_values(int owners, int key, int index) {
    int sum = 0;
    for (int owner = 0; owner < owners; owner++)
        sum += value(owner, key, index);
    return sum;
}

static inline int *compose(int *data, int length, int owner, int key) {
    for (int i = 0; i < length; i++)
        data[i] = value(owner, key, i);
    return data;
}

static inline bool reads(const int *data, int length, int owner, int key) {
    for (int i = 0; i < length; i++)
        if (data[i] != value(owner, key, i))
            return false;
    return true;
}

static inline bool describes(const MPI_Status *status, int source, int tag, int length) {
    int count;
    MPI_Get_count(status, MPI_INT, &count);
    return status->MPI_SOURCE == source && status->MPI_TAG == tag && count == length;
}

/* Receives what `source` has composed with `key`. */
static inline void expect(int length, int source, int tag, int key) {
    int *data = calloc(length + 1, sizeof *data);
    MPI_Status status;
    MPI_Recv(data, length + 1, MPI_INT, source, tag, WORLD, &status);
    CHECK(describes(&status, source, tag, length) && reads(data, length, source, key) && !data[length]);
    free(data);
}

static inline void await(MPI_Request *request) { MPI_Wait(request, MPI_STATUS_IGNORE); }

static inline bool completes(MPI_Request *request) {
    int done;
    MPI_Test(request, &done, MPI_STATUS_IGNORE);
    return done;
}

static inline int rank_in(MPI_Comm comm) {
    int number;
    MPI_Comm_rank(comm, &number);
    return number;
}

static inline int size_of(MPI_Comm comm) {
    int size;
    MPI_Comm_size(comm, &size);
    return size;
}

/* Puts the ranks out of step. */
static inline void dawdle(void) {
    static __thread int calls;
    usleep(value(rank, 0, calls++) % 1000);
}

/* MPI may have been initialized already. */
static inline void begin(void) {
    int initialized;
    MPI_Initialized(&initialized);
    if (!initialized)
        MPI_Init(NULL, NULL);
    rank = rank_in(WORLD);
    ranks = size_of(WORLD);
    /* A launcher that does not suit the library silently makes each rank a world of one. */
    CHECK(ranks > 1 || getenv("ALONE"));
    left = (rank + ranks - 1) % ranks;
    right = (rank + 1) % ranks;
    MPI_Comm_dup(WORLD, &steering);
    MPI_Bcast(&token, 1, MPI_UINT64_T, 0, steering);
    if (rank == 0 && !getenv("FORWARD")) {
        int out = OK(open("out", O_WRONLY | O_CREAT | O_TRUNC, 0644));
        OK(dup2(out, STDOUT_FILENO));
        close(out);
    }
}

/* All ranks learn whether the next stage has begun, or the last has ended. */
static inline bool gate_moves(void) {
    int seen[2] = {0};
    if (rank == 0) {
        seen[0] = try_gate();
        seen[1] = over;
    }
    MPI_Allreduce(MPI_IN_PLACE, seen, 2, MPI_INT, MPI_MAX, steering);
    if (rank != 0) {
        stage += seen[0];
        over = seen[1];
    }
    return seen[0] || seen[1];
}

static inline void nothing(void) {}

/* The stage in which `leave` was last called. */
static int left_in;

static inline void run_stages(void (*leave)(void), void (*round)(void), void (*collect)(void)) {
    while (!over) {
        left_in = stage;
        leave();
        for (bool first = true; first || !gate_moves(); first = false, rounds++) {
            dawdle();
            round();
            if (first) {
                MPI_Barrier(steering);
                if (rank == 0)
                    announce_stage();
            }
        }
        collect();
        MPI_Barrier(steering);
    }
}

static inline void run_rounds(void (*round)(void)) { run_stages(nothing, round, nothing); }

static inline int end(void) {
    int finalized;
    CHECK(rank_in(WORLD) == rank && size_of(WORLD) == ranks);
    MPI_Comm_free(&steering);
    MPI_Finalize();
    MPI_Finalized(&finalized);
    CHECK(finalized);
    return rank == 0 ? passed() : 0;
}

/* A round for programs that are about something else. */
static inline void pass_along(void) {
    static int sent[LONG];
    int length = lengths[rounds % COUNT(lengths)];
    MPI_Request request;
    MPI_Isend(compose(sent, length, rank, rounds), length, MPI_INT, right, 99, WORLD, &request);
    dawdle();
    expect(length, left, 99, rounds);
    await(&request);
}
