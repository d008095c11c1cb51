/* victim STEPS LOG [FAULT RANK STEP]: ranks that stir their memory into one another's, and print a digest every ten steps, also
 * to LOG. RANK makes the fault at STEP. A RANK of -1 makes it a flaky one, of any rank at any step. One that names a node
 * makes it that node's, from STEP on. */
#include "stages.h"

#include <mpi.h>

enum { WORDS = 1 << 18, FLAKY_ODDS = 360 };

static __attribute__((noinline)) void make(const char *fault, int rank) {
    static volatile int zero, one = 1;
    dprintf(2, "fault!\n");
    if (!strcmp(fault, "segv"))
        *(volatile int *)(long)zero = 1;
    if (!strcmp(fault, "divide"))
        zero = (rank + 7) * one / zero;
    if (!strcmp(fault, "abort"))
        abort();
    if (!strcmp(fault, "mpi-abort"))
        MPI_Abort(MPI_COMM_WORLD, 5);
    if (!strcmp(fault, "deadlock"))
        MPI_Recv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 99, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    exit(3);
}

static bool strikes(const char *whom, int from, int rank, int step) {
    char host[64];
    unsigned dice;
    OK(gethostname(host, sizeof host));
    OK(getrandom(&dice, sizeof dice, 0));
    if (*whom == 'n')
        return step >= from && !strcmp(host, whom) && dice % 8 == 0;
    return *whom == '-' ? dice % FLAKY_ODDS == 0 : rank == atoi(whom) && step == from;
}

/* The file `greedy` makes it take all the memory that it can get. */
static void hoard(void) {
    for (int blocks = 0; blocks < 128 && exists("greedy"); blocks++) {
char *volatile block = malloc(16 * MIB);
        memset(block, 1, 16 * MIB);
    }
}

int main(int count, char **words) {
    int rank, ranks;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    uint64_t *memory = calloc(WORDS, sizeof *memory), own = rank, all = 0;
    for (int step = 1; step <= atoi(words[1]); step++) {
        for (int i = step % 64; i < WORDS; i += 64)
            own = memory[i] = (memory[i] + own + all) * 0xd1342543de82ef95 + step;
        if (count > 5 && strikes(words[4], atoi(words[5]), rank, step))
            make(words[3], rank);
        if (rank == ranks - 1)
            hoard();
        usleep(30000);
        MPI_Sendrecv_replace(&own, 1, MPI_UINT64_T, (rank + 1) % ranks, 0, (rank + ranks - 1) % ranks, 0, MPI_COMM_WORLD,
                             MPI_STATUS_IGNORE);
        MPI_Allreduce(&own, &all, 1, MPI_UINT64_T, MPI_BXOR, MPI_COMM_WORLD);
        if (rank == 0 && step % 10 == 0) {
            int log = OK(open(words[2], O_WRONLY | O_CREAT | O_APPEND, 0644));
            /* A whole page each time, so that a full disk shows. */
            CHECK(dprintf(log, "%3d %016lx%4075s\n", step, all, "") == 4096);
            OK(close(log));
            dprintf(1, "%3d %016lx\n", step, all);
        }
    }
    MPI_Finalize();
}
