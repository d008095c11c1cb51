#include "ranks.h"

static void append(const char *path, const char *line) {
    int fd = OK(open(path, O_WRONLY | O_CREAT | O_APPEND, 0644));
    CHECK(write(fd, line, strlen(line)) == (ssize_t)strlen(line));
    close(fd);
}

/* Each of these fails, or leaves a line twice, if it is done again without being undone. */
static void change_files(void) {
    if (rank == stage % ranks)
        OK(mkdir(format("folder%d", stage), 0755));
    MPI_Barrier(WORLD);
    close(OK(open(format("folder%d/%d", stage, rank), O_WRONLY | O_CREAT | O_EXCL, 0644)));
    append(format("own%d", rank), format("%d\n", stage));
    /* Whoever comes first creates the second file. */
    append("common", format("%d %d\n", stage, rank));
    append(format("common%d", stage), format("%d\n", rank));
    MPI_Barrier(WORLD);
    /* Undoing this takes the ranks' changes in the right order. */
    if (rank == (stage + 1) % ranks)
        OK(rename(format("folder%d/%d", stage, left), format("moved%d", stage)));
}

static int lines_in(const char *path) {
    int count = 0;
    for (const char *text = read_file(path); *text; text++)
        count += *text == '\n';
    return count;
}

int main(void) {
    begin();
    run_stages(change_files, pass_along, nothing);
    CHECK(lines_in(format("own%d", rank)) == stage + 1 && lines_in("common") == (stage + 1) * ranks);
    for (int past = 0; past <= stage; past++)
        CHECK(lines_in(format("common%d", past)) == ranks && exists(format("moved%d", past)));
    return end();
}
