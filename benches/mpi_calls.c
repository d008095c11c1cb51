/* On two ranks, prints the nanoseconds that each common MPI call takes, or with an argument, the MB/s of long
 * messages: the best of several rounds. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

enum { WINDOW = 8, LONG = 1 << 20 };

static int rank;
static MPI_Request standing[2];
static char data[WINDOW][LONG];

static void ping_pong(void) {
    if (rank == 0) MPI_Send(data, 8, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    MPI_Recv(data, 8, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(data, 8, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
}

static void exchange(void) {
    MPI_Request requests[2];
    MPI_Irecv(data[0], 8, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, &requests[0]);
    MPI_Isend(data[1], 8, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, &requests[1]);
    MPI_Waitall(2, requests, (MPI_Status[2]){0});
}

static void sendrecv(void) {
    MPI_Sendrecv(data[1], 8, MPI_BYTE, !rank, 0, data[0], 8, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void persistent(void) {
    MPI_Startall(2, standing);
    MPI_Waitall(2, standing, (MPI_Status[2]){0});
}

static void iallreduce(void) {
    double term = rank, sum;
    MPI_Request request;
    MPI_Iallreduce(&term, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void allreduce(void) {
    double term = rank, sum;
    MPI_Allreduce(&term, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
}

static void iprobe(void) {
    int found;
    MPI_Iprobe(MPI_ANY_SOURCE, 1, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
}

static void comm_rank(void) { MPI_Comm_rank(MPI_COMM_WORLD, &rank); }

static void stream(void) {
    MPI_Request requests[WINDOW];
    for (int i = 0; i < WINDOW; i++) {
        if (rank == 0) MPI_Isend(data[i], LONG, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[i]);
        if (rank == 1) MPI_Irecv(data[i], LONG, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[i]);
    }
    MPI_Waitall(WINDOW, requests, (MPI_Status[WINDOW]){0});
    MPI_Barrier(MPI_COMM_WORLD);
}

/* MPI_Wtime is among the things under test, so another clock measures. */
static double nanoseconds(void (*call)(void), int count) {
    double best = 1e18;
    for (int round = 0; round < 50; round++) {
        struct timespec from, to;
        MPI_Barrier(MPI_COMM_WORLD);
        clock_gettime(CLOCK_MONOTONIC, &from);
        for (int i = 0; i < count; i++) call();
        clock_gettime(CLOCK_MONOTONIC, &to);
        double each = ((to.tv_sec - from.tv_sec) * 1e9 + to.tv_nsec - from.tv_nsec) / count;
        if (each < best) best = each;
    }
    return best;
}

static void report(const char *name, double value) {
    if (rank == 0) printf("%s\t%f\n", name, value);
}

int main(int count, char **arguments) {
    MPI_Init(&count, &arguments);
    comm_rank();
    if (count > 1) {
        memset(data, 1, sizeof data);
        report("messages of 1 MiB", sizeof data * 1e3 / nanoseconds(stream, 4));
    } else {
        report("ping-pong, one way (2 calls)", nanoseconds(ping_pong, 2000) / 2);
        report("Irecv + Isend + Waitall (3 calls)", nanoseconds(exchange, 2000));
        report("Sendrecv", nanoseconds(sendrecv, 2000));
        MPI_Recv_init(data[0], 8, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, &standing[0]);
        MPI_Send_init(data[1], 8, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, &standing[1]);
        report("Startall + Waitall (2 calls)", nanoseconds(persistent, 2000));
        report("Iallreduce + Wait (2 calls)", nanoseconds(iallreduce, 2000));
        report("Allreduce", nanoseconds(allreduce, 2000));
        report("Iprobe", nanoseconds(iprobe, 10000));
        report("Comm_rank", nanoseconds(comm_rank, 50000));
    }
    return MPI_Finalize();
}
