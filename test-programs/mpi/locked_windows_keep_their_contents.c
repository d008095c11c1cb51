#include "windows.h"

static void under_locks(void) {
    EACH_WINDOW(window) {
        MPI_Win_lock(rounds % 2 ? MPI_LOCK_SHARED : MPI_LOCK_EXCLUSIVE, right, 0, window->handle);
        access_right(window);
        MPI_Win_unlock(right, window->handle);
        MPI_Barrier(WORLD);
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, window->handle);
        check_accesses(window);
        MPI_Win_unlock(rank, window->handle);
    }
}

int main(void) {
    begin();
    open_windows();
    run_rounds(under_locks);
    close_windows();
    return end();
}
