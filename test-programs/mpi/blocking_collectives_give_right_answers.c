#define COLLECTIVE(name, unused, ...) (dawdle(), MPI_##name(__VA_ARGS__))
#include "collectives.h"

int main(void) {
    begin();
    run_rounds(every_collective);
    return end();
}
