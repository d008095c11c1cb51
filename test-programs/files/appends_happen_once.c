/* A log that is held open in append mode gains each stage's line once, at its end. */
#include "stages.h"

int main(void) {
    char wanted[256] = "earlier\n";
    write_file("log", wanted);
    int log = OK(open("log", O_WRONLY | O_APPEND));
    while (next_stage()) {
        OK(lseek(log, 0, SEEK_SET));
        put(log, format("%d\n", stage));
        CHECK(file_is("log", strcat(wanted, format("%d\n", stage))));
    }
    return passed();
}
