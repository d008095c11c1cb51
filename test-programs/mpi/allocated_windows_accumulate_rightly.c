/* Types, operations, lengths and layouts in every combination, in memory that the library would have allocated. */
#include "ranks.h"

enum { MOST = 1100, WIDEST = 32, ROOM = 2 * MOST * WIDEST };
enum Layout { PLAIN, CONTIGUOUS, STRIDED, LAYOUTS };

#define NUMBER(name, type) static void name(void *place, int value) { *(type *)place = value; }
#define PAIR(name, type)                                                                                               \
    static void name(void *place, int value) {                                                                         \
        struct { type value; int index; } *pair = place;                                                               \
        pair->value = value, pair->index = value * -70001;                                                             \
    }
NUMBER(set_char, signed char) NUMBER(set_short, short) NUMBER(set_int, int) NUMBER(set_long, long)
NUMBER(set_float, float) NUMBER(set_double, double) NUMBER(set_complex, double _Complex)
PAIR(set_short_int, short) PAIR(set_2int, int) PAIR(set_long_int, long) PAIR(set_double_int, double)

typedef struct {
    MPI_Datatype type;
    void (*set)(void *, int);
    MPI_Op op;
} Element;

static _Alignas(16) char sent[ROOM], found[ROOM], expected[ROOM], packed[2][ROOM];
static char *own;
static MPI_Win window;

static void populate(char *data, Element element, int count, int seed) {
    MPI_Aint bound, extent;
    MPI_Type_get_extent(element.type, &bound, &extent);
    for (int i = 0; i < count; i++)
        element.set(data + i * extent, (seed * 7 + i * (seed % 5 + 1)) % 50);
}

/* Padding is not compared. */
static bool are_equal(const char *one, const char *other, int count, MPI_Datatype type) {
    int sizes[2] = {0};
    MPI_Pack(one, count, type, packed[0], ROOM, &sizes[0], WORLD);
    MPI_Pack(other, count, type, packed[1], ROOM, &sizes[1], WORLD);
    return !memcmp(packed[0], packed[1], sizes[0]);
}

static void try(Element element, MPI_Op op, int length, enum Layout layout, bool fetches) {
    MPI_Datatype type = element.type;
    int count = layout == PLAIN ? length : 1, span = 2 * length;
    if (layout != PLAIN) {
        MPI_Type_vector(length, 1, layout == STRIDED ? 2 : 1, element.type, &type);
        MPI_Type_commit(&type);
    }
    populate(own, element, span, rank + rounds);
    populate(sent, element, span, rank + 11);
    populate(found, element, span, 3);
    MPI_Win_fence(0, window);
    if (!fetches)
        MPI_Accumulate(sent, count, type, right, 0, count, type, op, window);
    else if (length == 1 && layout == PLAIN)
        MPI_Fetch_and_op(sent, found, type, right, 0, op, window);
    else
        MPI_Get_accumulate(sent, count, type, found, count, type, right, 0, count, type, op, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);

    populate(expected, element, span, right + rounds);
    CHECK(!fetches || are_equal(found, expected, count, type));
    populate(expected, element, span, op == MPI_REPLACE ? left + 11 : rank + rounds);
    populate(sent, element, span, left + 11);
    if (op == element.op)
        MPI_Reduce_local(sent, expected, span, element.type, op);
    CHECK(are_equal(own, expected, count, type));
    if (layout != PLAIN)
        MPI_Type_free(&type);
}

static void try_all(void) {
    const Element elements[] = {
        {MPI_SIGNED_CHAR, set_char, MPI_SUM},     {MPI_SHORT, set_short, MPI_MAX},
        {MPI_INT, set_int, MPI_SUM},              {MPI_LONG, set_long, MPI_BXOR},
        {MPI_FLOAT, set_float, MPI_PROD},         {MPI_DOUBLE, set_double, MPI_SUM},
        {MPI_C_DOUBLE_COMPLEX, set_complex, MPI_SUM}, {MPI_2INT, set_2int, MPI_MAXLOC},
        {MPI_LONG_INT, set_long_int, MPI_MINLOC}, {MPI_DOUBLE_INT, set_double_int, MPI_MAXLOC},
    };
    const int sizes[] = {1, 7, 40, MOST};
    for (int nth = 0; nth < 4; nth++) {
        for (size_t kind = 0; kind < sizeof elements / sizeof *elements; kind++)
            for (enum Layout layout = PLAIN; layout < LAYOUTS; layout++) {
                Element element = elements[kind];
                try(element, element.op, sizes[nth], layout, false);
                try(element, element.op, sizes[nth], layout, true);
                try(element, MPI_REPLACE, sizes[nth], layout, rounds % 2);
                try(element, MPI_NO_OP, sizes[nth], layout, true);
            }
        Element short_int = {MPI_SHORT_INT, set_short_int, MPI_MAXLOC};
        try(short_int, MPI_REPLACE, sizes[nth], PLAIN, rounds % 2);
        try(short_int, MPI_NO_OP, sizes[nth], PLAIN, true);
    }
}

/* What Open MPI would get wrong is an error. */
static void reduce_short_pairs(void) {
    struct { short value; int index; } pair = {60, -70001}, *mine = (void *)own;
    mine->value = mine->index = 0;
    MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    MPI_Win_fence(0, window);
    int code = MPI_Accumulate(&pair, 1, MPI_SHORT_INT, right, 0, 1, MPI_SHORT_INT, MPI_MAXLOC, window);
    MPI_Win_fence(0, window);
    CHECK(code == MPI_ERR_UNSUPPORTED_OPERATION || (mine->value == pair.value && mine->index == pair.index));
}

int main(void) {
    begin();
    MPI_Win_allocate(ROOM, 1, MPI_INFO_NULL, WORLD, &own, &window);
    run_rounds(try_all);
    reduce_short_pairs();
    MPI_Win_free(&window);
    return end();
}
