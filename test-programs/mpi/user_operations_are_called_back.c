#include "ranks.h"

/* x -> scale * x + shift. Composing these does not commute. */
struct map {
    unsigned scale, shift;
};

static MPI_Datatype map_type;
static MPI_Op composition;
static __thread uint64_t thread_mark;
static struct map late;
static MPI_Request pending;

static struct map then(struct map first, struct map second) {
    return (struct map){first.scale * second.scale, first.shift * second.scale + second.shift};
}

static void compose_maps(void *in, void *in_out, int *count, MPI_Datatype *type) {
    int size;
    CHECK(*type == map_type && thread_mark == token);
    MPI_Type_size(*type, &size);
    CHECK(size == sizeof(struct map));
    /* The callback is free to use the program's own C library. */
    struct map *first = memcpy(malloc(*count * size), in, *count * size), *second = in_out;
    for (int i = 0; i < *count; i++)
        second[i] = then(first[i], second[i]);
    free(first);
}

static struct map map_of(int owner, int key) { return (struct map){value(owner, key, 0), value(owner, key, 1)}; }

static bool composes(struct map got, int owners, int key) {
    struct map wanted = {1, 0};
    for (int owner = 0; owner < owners; owner++)
        wanted = then(wanted, map_of(owner, key));
    return got.scale == wanted.scale && got.shift == wanted.shift;
}

static void reduce(void) {
    struct map own = map_of(rank, rounds), got;
    MPI_Allreduce(&own, &got, 1, map_type, composition, WORLD);
    CHECK(composes(got, ranks, rounds));
    dawdle();
    MPI_Scan(&own, &got, 1, map_type, composition, WORLD);
    CHECK(composes(got, rank + 1, rounds));
    own = map_of(0, rounds);
    got = map_of(1, rounds);
    MPI_Reduce_local(&own, &got, 1, map_type, composition);
    int commutes;
    MPI_Op_commutative(composition, &commutes);
    CHECK(composes(got, 2, rounds) && !commutes);
}

static void leave(void) {
    MPI_Op passing;
    late = map_of(rank, stage);
    MPI_Op_create(compose_maps, false, &passing);
    MPI_Iallreduce(MPI_IN_PLACE, &late, 1, map_type, passing, WORLD, &pending);
    MPI_Op_free(&passing);
}

static void collect(void) {
    await(&pending);
    CHECK(composes(late, ranks, left_in));
}

int main(void) {
    begin();
    thread_mark = token;
    MPI_Type_contiguous(2, MPI_UNSIGNED, &map_type);
    MPI_Type_commit(&map_type);
    MPI_Op_create(compose_maps, false, &composition);
    run_stages(leave, reduce, collect);
    return end();
}
