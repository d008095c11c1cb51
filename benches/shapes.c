/* shapes SHAPE COUNT: a job with so many of one thing. It prints a line when it is set up, and answers each letter on
 * standard input with another. `t` changes a little of its memory, or touches all its files. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef RANKS
#include <mpi.h>
#endif

#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

static void *idle(void *unused) {
    for (;;) pause();
    return unused;
}

static void add(const char *shape, long number) {
    if (!strcmp(shape, "threads")) {
        pthread_attr_t small;
        pthread_attr_init(&small);
        pthread_attr_setstacksize(&small, 128 << 10);
        MUST(!pthread_create(&(pthread_t){0}, &small, idle, NULL));
    } else if (!strcmp(shape, "descriptors")) {
        int pair[2];
        if (number % 6 == 0) MUST(open("shapes", O_RDONLY) >= 0);
        if (number % 6 == 1) MUST(eventfd(1, 0) >= 0);
        if (number % 6 == 2) MUST(!pipe(pair) && write(pair[1], "x", 1) == 1);
        if (number % 6 == 4) MUST(!socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
    } else if (!strcmp(shape, "mappings")) {
        long *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        MUST(page != MAP_FAILED);
        *page = number + 1;
        if (number % 2) mprotect(page, 4096, PROT_READ);
    } else if (!strcmp(shape, "processes")) {
        pid_t child = fork();
        MUST(child >= 0);
        if (!child) idle(NULL);
    }
}

static void touch_files(long count) {
    char name[64];
    for (long number = 0; number < count; number++) {
        sprintf(name, "files/%ld", number / 1000);
        if (number % 1000 == 0) mkdir("files", 0700), mkdir(name, 0700);
        sprintf(name + strlen(name), "/%ld", number);
        int file = open(name, O_WRONLY | O_CREAT | O_APPEND, 0600);
        MUST(file >= 0 && write(file, name, 8) == 8 && !close(file));
    }
}

int main(int argc, char **argv) {
    static volatile long changes;
    MUST(argc == 3);
    long count = atol(argv[2]);
    int rank = 0, letter = 'p';
    for (long number = 0; number < count; number++) add(argv[1], number);
#ifdef RANKS
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
#endif
    for (; letter != EOF; letter = rank ? 0 : getchar()) {
#ifdef RANKS
        /* The letter goes round a ring, without spinning: there may be more ranks than cores. */
        int ranks;
        MPI_Comm_size(MPI_COMM_WORLD, &ranks);
        if (!rank) MPI_Send(&letter, 1, MPI_INT, 1, 0, MPI_COMM_WORLD);
        for (int is_there; MPI_Iprobe(MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &is_there, MPI_STATUS_IGNORE), !is_there;) usleep(5000);
        MPI_Recv(&letter, 1, MPI_INT, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank) MPI_Send(&letter, 1, MPI_INT, (rank + 1) % ranks, 0, MPI_COMM_WORLD);
#endif
        changes++;
        if (letter == 't' && !strcmp(argv[1], "files")) touch_files(count);
        if (!rank) puts("1"), fflush(stdout);
    }
}
