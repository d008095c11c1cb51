/* Over TCP, or with one rank, Open MPI 4 can allocate a window but cannot make one of given memory. */
#include "ranks.h"

static struct window {
    MPI_Win handle;
    int *own, left, right;
} windows[4];

/* Each rank counts in units of its own, and the first has a size that puts the others out of line with pages. */
static int step_of(int owner) { return owner % 2 ? 1 : sizeof(int); }

static void pass_on(void) {
    static int sent[MEDIUM];
    for (struct window *window = windows; window < windows + COUNT(windows); window++) {
        int one = 1, before;
        MPI_Aint second = step_of(window->right);
        MPI_Win_fence(0, window->handle);
        MPI_Put(compose(sent, MEDIUM, rank, rounds), MEDIUM, MPI_INT, window->right, second, MEDIUM, MPI_INT, window->handle);
        MPI_Put(sent, 1, MPI_INT, MPI_PROC_NULL, 0, 1, MPI_INT, window->handle);
        MPI_Fetch_and_op(&one, &before, MPI_INT, window->right, 0, MPI_SUM, window->handle);
        dawdle();
        MPI_Win_fence(0, window->handle);
        CHECK(before == rounds && window->own[0] == rounds + 1 && reads(window->own + 1, MEDIUM, window->left, rounds));
    }
}

int main(void) {
    begin();
    for (int nth = 0; nth < COUNT(windows); nth++) {
        struct window *window = &windows[nth];
        MPI_Comm comm = nth < 2 ? WORLD : MPI_COMM_SELF;
        window->left = nth < 2 ? left : rank, window->right = nth < 2 ? right : 0;
        (nth % 2 ? MPI_Win_allocate_shared : MPI_Win_allocate)(
            (MEDIUM + 1) * sizeof(int), sizeof(int) / step_of(rank_in(comm)), MPI_INFO_NULL, comm, &window->own, &window->handle);
        window->own[0] = 0;
    }
    run_rounds(pass_on);
    for (int nth = 0; nth < COUNT(windows); nth++) {
        int found, *base, *unit;
        MPI_Aint *size;
        MPI_Win_get_attr(windows[nth].handle, MPI_WIN_BASE, &base, &found);
        MPI_Win_get_attr(windows[nth].handle, MPI_WIN_SIZE, &size, &found);
        MPI_Win_get_attr(windows[nth].handle, MPI_WIN_DISP_UNIT, &unit, &found);
        CHECK(base == windows[nth].own && *size == (MEDIUM + 1) * sizeof(int));
        CHECK(*unit * step_of(nth < 2 ? rank : 0) == sizeof(int));
        MPI_Win_free(&windows[nth].handle);
    }
    return end();
}
