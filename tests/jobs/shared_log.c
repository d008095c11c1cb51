/* Each stage appends its number to a file that others may append to as well. */
#include "stages.h"

int main(void) {
    while (next_stage()) {
        int log = OK(open("results.csv", O_WRONLY | O_CREAT | O_APPEND, 0644));
        put(log, format("%d\n", stage));
        close(log);
    }
    return passed();
}
