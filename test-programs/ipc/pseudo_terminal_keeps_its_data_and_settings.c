/* It is a child's controlling terminal, with unread text in both directions. */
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
        put(slave, format("%d", stage));
    }
    take_signal(SIGINT);
}

int main(void) {
    struct termios settings;
    struct winsize size = {.ws_row = 33, .ws_col = 111};
    OK(openpty(&master, &slave, NULL, NULL, &size));
    OK(tcgetattr(slave, &settings));
    settings.c_lflag &= ~ECHO;
    settings.c_cc[VINTR] = '!';
    OK(tcsetattr(slave, TCSANOW, &settings));
    struct worker child = hire(use_terminal);
    while (put(master, format("line %d\n", stage)), next_stage()) {
        CHECK(yields(master, format("%d", stage - 1)));
        step(child);
        CHECK(ioctl(slave, TIOCGWINSZ, &size) == 0 && size.ws_row == 33 && size.ws_col == 111);
        CHECK(tcgetattr(slave, &settings) == 0 && !(settings.c_lflag & ECHO));
    }
    put(master, "!");
    dismiss(child);
    return passed();
}
