/* The processes that touch these files begin and end between two checkpoints. */
#include "stages.h"

int main(void) {
    char wanted[256] = "";
    while (next_stage()) {
        CHECK(system(format("mkdir step%d && echo %d >> log && cp log step%d/log", stage, stage, stage)) == 0);
        CHECK(file_is(format("step%d/log", stage), strcat(wanted, format("%d\n", stage))));
    }
    return passed();
}
