/* Adds the number of each signal that it gets to the file `signals`. */
#include "stages.h"

static int log_fd;

static void note(int number) {
    char text[] = {'0' + number / 10, '0' + number % 10, '\n'};
    CHECK(write(log_fd, text, sizeof text) == sizeof text);
}

int main(void) {
    log_fd = OK(open("signals", O_WRONLY | O_CREAT | O_TRUNC, 0600));
    for (int number = 1; number < 32; number++)
        if (number != SIGSEGV && number != SIGCONT)
            signal(number, note);
    all_stages();
    return passed();
}
