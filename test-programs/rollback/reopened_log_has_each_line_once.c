/* The log is closed at every checkpoint, and opened by libc from inside, out of reach of an interposed `open`. */
#include "stages.h"

int main(void) {
    char wanted[256] = "";
    while (next_stage()) {
        FILE *log = fopen("log", "a");
        fprintf(log, "stage %d\n", stage);
        CHECK(fclose(log) == 0 && file_is("log", strcat(wanted, format("stage %d\n", stage))));
    }
    return passed();
}
