/* A window of each kind, for the programs that try each way to synchronize. */
#pragma once
#include "ranks.h"

#include <stddef.h>

enum { CREATED, ALLOCATED, DYNAMIC, SHARED, KINDS };

/* Only the left neighbour writes here. The counter shows a lost or repeated update; `kept` is written once. */
struct exposed {
    int counter, message[MEDIUM], kept[MEDIUM];
};

static struct window {
    MPI_Win handle;
    struct exposed *own;
    MPI_Aint right_base;
} windows[KINDS];

#define EACH_WINDOW(window) for (struct window *window = windows; window < windows + KINDS; window++)
#define AT(window, field) ((window)->right_base + offsetof(struct exposed, field))

static inline void open_windows(void) {
    /* Debian's MPICH misplaces accesses to an allocated window whose size is not round. */
    MPI_Aint size = (sizeof(struct exposed) + PAGE - 1) / PAGE * PAGE, address;
    MPI_Alloc_mem(size, MPI_INFO_NULL, &windows[CREATED].own);
    MPI_Win_create(windows[CREATED].own, size, 1, MPI_INFO_NULL, WORLD, &windows[CREATED].handle);
    MPI_Win_allocate(size, 1, MPI_INFO_NULL, WORLD, &windows[ALLOCATED].own, &windows[ALLOCATED].handle);
    MPI_Win_allocate_shared(size, 1, MPI_INFO_NULL, WORLD, &windows[SHARED].own, &windows[SHARED].handle);
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &windows[DYNAMIC].handle);
    MPI_Win_attach(windows[DYNAMIC].handle, windows[DYNAMIC].own = malloc(size), size);
    MPI_Get_address(windows[DYNAMIC].own, &address);
    MPI_Sendrecv(&address, 1, MPI_AINT, left, 0, &windows[DYNAMIC].right_base, 1, MPI_AINT, right, 0, WORLD,
                 MPI_STATUS_IGNORE);
    EACH_WINDOW(window) {
        window->own->counter = 0;
        compose(window->own->kept, MEDIUM, rank, window - windows);
    }
    MPI_Barrier(WORLD);
}

static int outgoing[MEDIUM], fetched[MEDIUM];

/* One round's operations, to be called inside an epoch. */
static inline void access_right(struct window *window) {
    static const int one = 1;
    memset(fetched, 0, sizeof fetched);
    compose(outgoing, MEDIUM, rank, rounds);
    MPI_Put(outgoing, MEDIUM, MPI_INT, right, AT(window, message), MEDIUM, MPI_INT, window->handle);
    MPI_Accumulate(&one, 1, MPI_INT, right, AT(window, counter), 1, MPI_INT, MPI_SUM, window->handle);
    MPI_Get(fetched, MEDIUM, MPI_INT, right, AT(window, kept), MEDIUM, MPI_INT, window->handle);
    dawdle();
}

static inline void check_accesses(struct window *window) {
    CHECK(reads(fetched, MEDIUM, right, window - windows));
    CHECK(window->own->counter == rounds + 1 && reads(window->own->message, MEDIUM, left, rounds));
}

static inline void close_windows(void) {
    static const int flavours[] = {MPI_WIN_FLAVOR_CREATE, MPI_WIN_FLAVOR_ALLOCATE, MPI_WIN_FLAVOR_DYNAMIC,
                                   MPI_WIN_FLAVOR_SHARED};
    MPI_Barrier(WORLD);
    MPI_Win_detach(windows[DYNAMIC].handle, windows[DYNAMIC].own);
    EACH_WINDOW(window) {
        int *flavour, found;
        void *base;
        MPI_Win_get_attr(window->handle, MPI_WIN_CREATE_FLAVOR, &flavour, &found);
        CHECK(found && *flavour == flavours[window - windows]);
        MPI_Win_get_attr(window->handle, MPI_WIN_BASE, &base, &found);
        CHECK(found && base == (window == &windows[DYNAMIC] ? MPI_BOTTOM : window->own));
        MPI_Win_free(&window->handle);
    }
    MPI_Free_mem(windows[CREATED].own);
}
