#include "ranks.h"

static const MPI_Count beyond_int = (MPI_Count)3 << 30;

static MPI_Datatype huge, whole;
static MPI_Op addition;
static int pending[LONG], got[LONG];
static MPI_Request request;

static void add(void *in, void *in_out, MPI_Count *count, MPI_Datatype *type) {
    CHECK(*type == MPI_INT);
    for (MPI_Count i = 0; i < *count; i++)
        ((int *)in_out)[i] += ((int *)in)[i];
}

static void leave(void) { MPI_Isend_c(compose(pending, LONG, rank, stage), 1, whole, right, 1, WORLD, &request); }

static void measure_and_reduce(void) {
    MPI_Count size, counts[ranks];
    MPI_Aint places[ranks];
    int own = value(rank, rounds, 0), all[ranks], sum;
    MPI_Type_size_c(huge, &size);
    CHECK(size == beyond_int * (MPI_Count)sizeof(int));
    for (int i = 0; i < ranks; i++) {
        counts[i] = 1;
        places[i] = ranks - 1 - i;
    }
    MPI_Allgatherv_c(&own, 1, MPI_INT, all, counts, places, MPI_INT, WORLD);
    MPI_Allreduce_c(&own, &sum, 1, MPI_INT, addition, WORLD);
    CHECK(all[places[left]] == value(left, rounds, 0) && sum == sum_of_values(ranks, rounds, 0));
}

static void collect(void) {
    MPI_Status status;
    MPI_Count count;
    MPI_Recv_c(got, LONG, MPI_INT, left, 1, WORLD, &status);
    MPI_Get_count_c(&status, MPI_INT, &count);
    CHECK(count == LONG && reads(got, LONG, left, left_in));
    await(&request);
}

int main(void) {
    begin();
    MPI_Type_contiguous_c(beyond_int, MPI_INT, &huge);
    MPI_Type_contiguous_c(LONG, MPI_INT, &whole);
    MPI_Type_commit(&whole);
    MPI_Op_create_c(add, true, &addition);
    run_stages(leave, measure_and_reduce, collect);
    return end();
}
