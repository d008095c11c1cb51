#include "ranks.h"

static __thread uint64_t thread_mark;
static __thread volatile sig_atomic_t inside_mpi;
static atomic_long interruptions;
static pthread_t main_thread;
static int *main_errno;

static void on_tick(int number) {
    int saved = errno;
    CHECK(thread_mark == token && pthread_equal(pthread_self(), main_thread) && &errno == main_errno);
    FAILS(close(-1), EBADF);
    interruptions += inside_mpi;
    errno = saved;
}

static void *pester(void *unused) {
    for (; !over; usleep(300))
        CHECK(pthread_kill(main_thread, SIGUSR1) == 0);
    return NULL;
}

/* A round lasts until every rank has been interrupted in it. */
static void call_until_interrupted(void) {
    long before = interruptions;
    for (int all = false; !all;) {
        static int data[LONG];
        all = interruptions > before;
        compose(data, LONG, rank, rounds);
        inside_mpi = true;
        MPI_Sendrecv_replace(data, LONG, MPI_INT, right, 0, left, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Allreduce(MPI_IN_PLACE, &all, 1, MPI_INT, MPI_MIN, WORLD);
        inside_mpi = false;
        CHECK(reads(data, LONG, left, rounds));
    }
}

int main(void) {
    /* Set before the library starts, which must leave it in place. */
    handle(SIGUSR1, on_tick, SA_RESTART);
    begin();
    thread_mark = token;
    main_thread = pthread_self();
    main_errno = &errno;
    pthread_t pest = spawn(pester, 0);
    run_rounds(call_until_interrupted);
    join(pest);
    return end();
}
