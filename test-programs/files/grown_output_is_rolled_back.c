/* What a lost stage wrote is gone when the stage begins again, and what stdio still buffers is written once. */
#include "stages.h"

int main(void) {
    char wanted[256] = "";
    int output = OK(open("output", O_WRONLY | O_CREAT | O_TRUNC, 0644));
    FILE *buffered = fopen("buffered", "w");
    while (next_stage()) {
        CHECK(file_is("output", wanted));
        char *line = format("stage %d\n", stage);
        put(output, line);
        fputs(line, buffered);
        strcat(wanted, line);
    }
    CHECK(fclose(buffered) == 0 && file_is("buffered", wanted) && file_is("output", wanted));
    return passed();
}
