/* Each stage copies one line from standard input to standard error. */
#include "stages.h"

int main(void) {
    while (next_stage())
        for (char byte = 0; byte != '\n';)
            CHECK(read(0, &byte, 1) == 1 && write(2, &byte, 1) == 1);
    return passed();
}
