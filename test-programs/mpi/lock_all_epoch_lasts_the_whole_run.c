#include "windows.h"

static void flush_and_check(void) {
    EACH_WINDOW(window) {
        int count, same;
        MPI_Request request;
        MPI_Fetch_and_op(NULL, &count, MPI_INT, right, AT(window, counter), MPI_NO_OP, window->handle);
        MPI_Win_flush_local(right, window->handle);
        MPI_Rget(&same, 1, MPI_INT, right, AT(window, counter), 1, MPI_INT, window->handle, &request);
        await(&request);
        CHECK(count == rounds && same == rounds);
        access_right(window);
        MPI_Win_flush_all(window->handle);
        MPI_Barrier(WORLD);
        MPI_Win_sync(window->handle);
        check_accesses(window);
    }
}

int main(void) {
    begin();
    open_windows();
    EACH_WINDOW(window)
        MPI_Win_lock_all(0, window->handle);
    run_rounds(flush_and_check);
    EACH_WINDOW(window)
        MPI_Win_unlock_all(window->handle);
    close_windows();
    return end();
}
