/* It is a child's controlling terminal, with unread text in both directions and an unread end of file. A second
 * one holds more output than a single write can put in. */
#include "stages.h"
#include <pty.h>

static int master, slave;

static void use_terminal(void) {
    OK(setsid());
    OK(ioctl(slave, TIOCSCTTY, 0));
    block(SIGINT);
    put(slave, "0");
    while (next_step()) {
        CHECK(tcgetpgrp(slave) == getpid() && reads_exactly(slave, format("line %d\n", stage - 1)));
        CHECK(reads_exactly(slave, "last\x7f") && reads_exactly(slave, ""));
        put(slave, format("%d", stage));
    }
    take_signal(SIGINT);
}

int main(void) {
    enum { BACKLOG = 17 << 10, PIECE = 256 };
    int reader, writer;
    struct termios raw = {0};
    cfmakeraw(&raw);
    OK(openpty(&reader, &writer, NULL, &raw, NULL));
    char *backlog = map_noise(BACKLOG, 1);
    /* A writer that had to wait for the kernel to pass data on would be woken only by a read. */
    OK(fcntl(writer, F_SETFL, O_NONBLOCK));
    for (int at = 0, more; at < BACKLOG; at += more)
        UNTIL((more = write(writer, backlog + at, PIECE - at % PIECE)) > 0);
    struct termios settings;
    struct winsize size = {.ws_row = 33, .ws_col = 111};
    OK(openpty(&master, &slave, NULL, NULL, &size));
    OK(tcgetattr(slave, &settings));
    settings.c_lflag &= ~ECHO;
    settings.c_cc[VINTR] = '!';
    OK(tcsetattr(slave, TCSANOW, &settings));
    struct worker child = hire(use_terminal);
    /* The erase character is quoted, and two end-of-file characters follow. */
    while (put(master, format("line %d\nlast\x16\x7f\x04\x04", stage)), next_stage()) {
        CHECK(yields(master, format("%d", stage - 1)));
        step(child);
        CHECK(ioctl(slave, TIOCGWINSZ, &size) == 0 && size.ws_row == 33 && size.ws_col == 111);
        CHECK(tcgetattr(slave, &settings) == 0 && !(settings.c_lflag & ECHO));
    }
    put(master, "!");
    dismiss(child);
    memset(backlog, 0, BACKLOG);
    read_fully(reader, backlog, BACKLOG);
    CHECK(holds(backlog, BACKLOG, 1) && !readable(reader));
    return passed();
}
