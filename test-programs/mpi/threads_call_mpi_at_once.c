#include "ranks.h"

#include <omp.h>

enum { THREADS = 3, WAKE = 50 };

static MPI_Comm comms[THREADS];
static pthread_t sleeper;
static __thread int own_number = -1;

static void in_each_thread(void) {
#pragma omp parallel num_threads(THREADS)
    {
        int number = omp_get_thread_num(), key = rounds + number, is_main, sent[MEDIUM], sum = value(rank, key, 0);
        CHECK(omp_get_num_threads() == THREADS && own_number == (rounds ? number : -1));
        own_number = number;
        MPI_Is_thread_main(&is_main);
        CHECK(is_main == (number == 0));
        MPI_Request request;
        MPI_Isend(compose(sent, MEDIUM, rank, key), MEDIUM, MPI_INT, right, number, WORLD, &request);
        dawdle();
        expect(MEDIUM, left, number, key);
        await(&request);
        MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, comms[number]);
        CHECK(sum == sum_of_values(ranks, key, 0));
    }
}

static void *receive_next_stage(void *key) {
    expect(1, left, WAKE, (intptr_t)key);
    return NULL;
}

static void leave(void) { sleeper = spawn(receive_next_stage, stage); }

static void collect(void) {
    MPI_Send(&(int){value(rank, left_in, 0)}, 1, MPI_INT, right, WAKE, WORLD);
    join(sleeper);
}

int main(void) {
    int level;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &level);
    CHECK(level == MPI_THREAD_MULTIPLE);
    begin();
    for (int number = 0; number < THREADS; number++)
        MPI_Comm_dup(WORLD, &comms[number]);
    run_stages(leave, in_each_thread, collect);
    MPI_Query_thread(&level);
    CHECK(level == MPI_THREAD_MULTIPLE);
    return end();
}
