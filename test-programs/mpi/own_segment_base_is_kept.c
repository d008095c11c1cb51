/* The GS base is the program's to use, as some runtimes do. */
#include "ranks.h"

#include <asm/prctl.h>
#include <sys/syscall.h>

static uint64_t segment;
static MPI_Op checked_sum;
static atomic_long interruptions;

static void check_base(void) {
    uint64_t first;
    __asm__ volatile("mov %%gs:0, %0" : "=r"(first));
    CHECK(first == token);
}

static void add(void *in, void *in_out, int *count, MPI_Datatype *type) {
    int size;
    check_base();
    MPI_Type_size(*type, &size);
    check_base();
    *(int *)in_out += *(int *)in;
}

static void on_tick(int number) {
    check_base();
    interruptions++;
}

static void *pester(void *victim) {
    for (; !over; usleep(300))
        CHECK(pthread_kill((pthread_t)victim, SIGUSR1) == 0);
    return NULL;
}

static void reduce(void) {
    int own = value(rank, rounds, 0), sum;
    MPI_Allreduce(&own, &sum, 1, MPI_INT, checked_sum, WORLD);
    check_base();
    CHECK(sum == sum_of_values(ranks, rounds, 0));
    pass_along();
    check_base();
}

int main(void) {
    begin();
    segment = token;
    OK(syscall(SYS_arch_prctl, ARCH_SET_GS, &segment));
    handle(SIGUSR1, on_tick, SA_RESTART);
    MPI_Op_create(add, true, &checked_sum);
    pthread_t pest = spawn(pester, pthread_self());
    run_rounds(reduce);
    join(pest);
    CHECK(interruptions > 0);
    return end();
}
