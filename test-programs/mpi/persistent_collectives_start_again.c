#include "ranks.h"

static MPI_Request current;

static void run_once(void) {
    MPI_Start(&current);
    dawdle();
    await(&current);
    MPI_Request_free(&current);
}

#define COLLECTIVE(name, unused, ...) (MPI_##name##_init(__VA_ARGS__, MPI_INFO_NULL, &current), run_once())
#include "collectives.h"

static int terms[MEDIUM], sums[MEDIUM], news[MEDIUM];
static MPI_Request active, inactive;

static void leave(void) {
    compose(terms, MEDIUM, rank, stage);
    MPI_Start(&active);
}

static void collect(void) {
    await(&active);
    for (int i = 0; i < MEDIUM; i++)
        CHECK(sums[i] == sum_of_values(ranks, left_in, i));
    compose(news, MEDIUM, rank, stage);
    MPI_Start(&inactive);
    await(&inactive);
    CHECK(reads(news, MEDIUM, 1, stage));
}

int main(void) {
    begin();
    MPI_Allreduce_init(terms, sums, MEDIUM, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, &active);
    MPI_Bcast_init(news, MEDIUM, MPI_INT, 1, WORLD, MPI_INFO_NULL, &inactive);
    run_stages(leave, every_collective, collect);
    MPI_Request_free(&active);
    MPI_Request_free(&inactive);
    return end();
}
