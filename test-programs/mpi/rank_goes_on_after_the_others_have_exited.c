#include "ranks.h"

#include <sys/file.h>

int main(void) {
    begin();
    pass_along();
    /* The others hold this lock until they exit. */
    int lock = OK(open("alive", O_RDONLY | O_CREAT, 0644)), finalized;
    if (rank != 0)
        OK(flock(lock, LOCK_SH));
    MPI_Barrier(WORLD);
    MPI_Finalize();
    if (rank != 0)
        return 0;
    UNTIL(flock(lock, LOCK_EX | LOCK_NB) == 0);
    close(lock);
    all_stages();
    MPI_Finalized(&finalized);
    CHECK(finalized);
    return passed();
}
