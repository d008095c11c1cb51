/* Once there is a file `go`, appends a line to `log`, makes `made`, and exits with 3; with 1 if `made` is there. */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

int main(void) {
    close(creat("started", 0600));
    while (access("go", F_OK) != 0)
        usleep(10000);
    FILE *log = fopen("log", "a");
    fputs("once\n", log);
    return fclose(log) == 0 && open("made", O_WRONLY | O_CREAT | O_EXCL, 0600) >= 0 ? 3 : 1;
}
