/* Prints the nanoseconds that each common call takes: the best of several rounds. */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static void *nothing(void *argument) { return argument; }

static void allocate(void) {
    void *volatile memory = malloc(64);
    free(memory);
}

static void open_file(void) { close(open("/etc/passwd", O_RDONLY)); }

static void thread(void) {
    pthread_t id;
    if (pthread_create(&id, NULL, nothing, NULL) || pthread_join(id, NULL)) exit(1);
}

static void spawn(void) {
    int status;
    pid_t child = fork();
    if (!child) _exit(execl("/bin/true", "true", NULL));
    if (waitpid(child, &status, 0) != child || status) exit(1);
}

static void measure(const char *name, void (*call)(void), int count) {
    double best = 1e18;
    for (int round = 0; round < 20; round++) {
        struct timespec from, to;
        clock_gettime(CLOCK_MONOTONIC, &from);
        for (int i = 0; i < count; i++) call();
        clock_gettime(CLOCK_MONOTONIC, &to);
        double each = ((to.tv_sec - from.tv_sec) * 1e9 + to.tv_nsec - from.tv_nsec) / count;
        if (each < best) best = each;
    }
    printf("%s\t%f\n", name, best);
}

int main(void) {
    measure("malloc + free", allocate, 500000);
    measure("open + close", open_file, 5000);
    measure("thread creation", thread, 200);
    measure("fork + exec", spawn, 10);
}
