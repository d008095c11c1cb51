#include "ranks.h"

enum { VECTOR, HVECTOR, INDEXED, BLOCKS, STRUCT, SUBARRAY, DARRAY, RESIZED, NESTED, KINDS };
enum { SPAN = 32, PICKED = 4, INT = sizeof(int) };

/* Each type picks four ints out of an array. */
static const int picks[KINDS][PICKED] = {
    [VECTOR] = {0, 1, 5, 6},   [HVECTOR] = {0, 1, 7, 8}, [INDEXED] = {8, 9, 2, 3},
    [BLOCKS] = {6, 7, 12, 13}, [STRUCT] = {9, 1, 2, 4},  [SUBARRAY] = {5, 6, 9, 10},
    [DARRAY] = {2, 3, 6, 7},   [RESIZED] = {0, 1, 3, 4}, [NESTED] = {0, 1, 6, 7},
};
static MPI_Datatype types[KINDS], uncommitted;
static int posted[KINDS][SPAN];
static MPI_Request receives[KINDS];

static void make_types(void) {
    MPI_Datatype pair, padded, inner;
    MPI_Type_contiguous(2, MPI_INT, &pair);
    MPI_Type_vector(2, 2, 5, MPI_INT, &types[VECTOR]);
    MPI_Type_create_hvector(2, 1, 7 * INT, pair, &types[HVECTOR]);
    MPI_Type_indexed(2, (int[]){1, 1}, (int[]){4, 1}, pair, &types[INDEXED]);
    MPI_Type_create_indexed_block(2, 1, (int[]){3, 6}, pair, &types[BLOCKS]);
    MPI_Type_create_struct(3, (int[]){1, 1, 1}, (MPI_Aint[]){9 * INT, INT, 4 * INT},
                           (MPI_Datatype[]){MPI_INT, pair, MPI_INT}, &types[STRUCT]);
    MPI_Type_create_subarray(2, (int[]){4, 4}, (int[]){2, 2}, (int[]){1, 1}, MPI_ORDER_C, MPI_INT, &types[SUBARRAY]);
    MPI_Type_create_darray(2, 1, 1, (int[]){8}, (int[]){MPI_DISTRIBUTE_CYCLIC}, (int[]){2}, (int[]){2}, MPI_ORDER_C,
                           MPI_INT, &types[DARRAY]);
    MPI_Type_create_resized(pair, 0, 3 * INT, &padded);
    MPI_Type_contiguous(2, padded, &types[RESIZED]);
    MPI_Type_vector(2, 1, 2, padded, &inner);
    MPI_Type_dup(inner, &types[NESTED]);
    MPI_Type_contiguous(2, pair, &uncommitted);
    MPI_Type_free(&pair);
    MPI_Type_free(&padded);
    MPI_Type_free(&inner);
    for (int kind = 0; kind < KINDS; kind++)
        MPI_Type_commit(&types[kind]);
}

/* The array holds what `left` picked with one type, placed by another, and nothing else. */
static void check_placed(int *got, int picked_by, int placed_by, int key) {
    for (int i = 0; i < PICKED; i++) {
        CHECK(got[picks[placed_by][i]] == value(left, key, picks[picked_by][i]));
        got[picks[placed_by][i]] = 0;
    }
    CHECK(!memcmp(got, (int[SPAN]){0}, SPAN * INT));
}

static void send_picked(int kind, int tag, int key) {
    int data[SPAN];
    MPI_Send(compose(data, SPAN, rank, key), 1, types[kind], right, tag, WORLD);
}

static void receive_placed(int kind, int placed_by, int tag, int key) {
    int got[SPAN] = {0}, count, elements;
    MPI_Status status;
    MPI_Recv(got, 1, types[placed_by], left, tag, WORLD, &status);
    MPI_Get_count(&status, types[placed_by], &count);
    MPI_Get_elements(&status, types[placed_by], &elements);
    CHECK(count == 1 && elements == PICKED);
    check_placed(got, kind, placed_by, key);
}

static void leave(void) {
    for (int kind = 0; kind < KINDS; kind++) {
        MPI_Datatype copy;
        send_picked(kind, kind, stage);
        MPI_Type_dup(types[kind], &copy);
        MPI_Irecv(posted[kind], 1, copy, left, KINDS + kind, WORLD, &receives[kind]);
        MPI_Type_free(&copy);
    }
}

static void exchange(void) {
    send_picked(rounds % KINDS, 100, rounds);
    dawdle();
    receive_placed(rounds % KINDS, rounds / KINDS % KINDS, 100, rounds);
}

/* The freed parents can still be reached by decoding. */
static void check_ancestry(void) {
    int integers[3], counts[3], combiner;
    MPI_Aint addresses[2], lower, extent;
    MPI_Datatype inner, padded;
    MPI_Type_get_envelope(types[NESTED], &counts[0], &counts[1], &counts[2], &combiner);
    CHECK(combiner == MPI_COMBINER_DUP && counts[2] == 1);
    MPI_Type_get_contents(types[NESTED], 0, 0, 1, integers, addresses, &inner);
    MPI_Type_get_contents(inner, 3, 0, 1, integers, addresses, &padded);
    MPI_Type_get_extent(padded, &lower, &extent);
    CHECK(integers[0] == 2 && integers[1] == 1 && integers[2] == 2 && lower == 0 && extent == 3 * INT);
    MPI_Type_free(&padded);
    MPI_Type_free(&inner);
}

static void collect(void) {
    for (int kind = 0; kind < KINDS; kind++) {
        receive_placed(kind, (kind + 1) % KINDS, kind, left_in);
        send_picked(VECTOR, KINDS + kind, stage);
        await(&receives[kind]);
        check_placed(posted[kind], VECTOR, kind, stage);
    }
    check_ancestry();
}

int main(void) {
    begin();
    make_types();
    run_stages(leave, exchange, collect);
    int data[PICKED], packed[SPAN], got[SPAN] = {0}, size = 0, position = 0;
    MPI_Type_commit(&uncommitted);
    MPI_Pack(compose(data, PICKED, rank, 0), 1, uncommitted, packed, sizeof packed, &size, WORLD);
    MPI_Unpack(packed, size, &position, got, 1, types[STRUCT], WORLD);
    for (int i = 0; i < PICKED; i++)
        CHECK(got[picks[STRUCT][i]] == data[i]);
    return end();
}
