/* The ranks map one file, and then remove its name. */
#include "ranks.h"

int main(void) {
    begin();
    int file = OK(open("common", O_RDWR | O_CREAT, 0600));
    OK(ftruncate(file, MIB));
    CHECK(mmap(NULL, MIB, READ_WRITE, MAP_SHARED, file, 0) != MAP_FAILED);
    MPI_Barrier(WORLD);
    unlink("common");
    run_rounds(pass_along);
    return end();
}
