#include "windows.h"

/* With no assertions, each fence opens the next epoch, so there is no time between epochs. */
static void between_fences(void) {
    EACH_WINDOW(window) {
        access_right(window);
        MPI_Win_fence(0, window->handle);
        check_accesses(window);
        MPI_Win_fence(0, window->handle);
    }
}

int main(void) {
    begin();
    open_windows();
    EACH_WINDOW(window)
        MPI_Win_fence(MPI_MODE_NOPRECEDE, window->handle);
    run_rounds(between_fences);
    close_windows();
    return end();
}
