/* Rank 0 reads standard input, which must hold the numbers from 0 in seven digits, a line each. It takes one line in
 * each stage, and at the end all the rest; their count goes to the file `lines`. */
#include "ranks.h"

static int lines;

/* Unbuffered, so that what is unread stays with the launcher. */
static bool take_line(void) {
    char line[9] = "";
    for (size_t got = 0, more; got < 8; got += more)
        if (!(more = OK(read(STDIN_FILENO, line + got, 8 - got))))
            break;
    CHECK(!*line || !strcmp(line, format("%07d\n", lines++)));
    return *line;
}

static void take_one(void) { CHECK(rank != 0 || take_line()); }

int main(void) {
    begin();
    run_stages(take_one, pass_along, nothing);
    if (rank == 0) {
        while (take_line())
            continue;
        dprintf(OK(creat("lines", 0644)), "%d", lines);
    }
    return end();
}
