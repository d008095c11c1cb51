#include "windows.h"

static MPI_Group origin, target;

static void post_start_complete_wait(void) {
    EACH_WINDOW(window) {
        MPI_Win_post(origin, 0, window->handle);
        MPI_Win_start(target, 0, window->handle);
        access_right(window);
        MPI_Win_complete(window->handle);
        if (rounds % 2)
            MPI_Win_wait(window->handle);
        else
            for (int done = false; !done;)
                MPI_Win_test(window->handle, &done);
        check_accesses(window);
    }
}

int main(void) {
    begin();
    MPI_Group world;
    MPI_Comm_group(WORLD, &world);
    MPI_Group_incl(world, 1, &left, &origin);
    MPI_Group_incl(world, 1, &right, &target);
    open_windows();
    run_rounds(post_start_complete_wait);
    close_windows();
    return end();
}
