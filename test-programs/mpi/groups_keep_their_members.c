#include "ranks.h"

static MPI_Group world, first, others, reversed, rotated, common, none;

static bool has_members(MPI_Group group, int count, const int *members) {
    int size, own, wanted = MPI_UNDEFINED, found[3];
    MPI_Group_size(group, &size);
    MPI_Group_rank(group, &own);
    MPI_Group_translate_ranks(group, count, (int[]){0, 1, 2}, world, found);
    for (int i = 0; i < count; i++)
        if (members[i] == rank)
            wanted = i;
    return size == count && own == wanted && !memcmp(found, members, count * sizeof *found);
}

static int relation(MPI_Group one, MPI_Group other) {
    int result;
    MPI_Group_compare(one, other, &result);
    return result;
}

static void check_groups(void) {
    CHECK(has_members(first, 1, (int[]){0}) && has_members(others, 2, (int[]){1, 2}));
    CHECK(has_members(reversed, 3, (int[]){2, 1, 0}) && has_members(rotated, 3, (int[]){1, 2, 0}));
    CHECK(has_members(common, 2, (int[]){2, 1}));
    CHECK(relation(none, MPI_GROUP_EMPTY) == MPI_IDENT && relation(common, others) == MPI_SIMILAR);
    CHECK(relation(first, others) == MPI_UNEQUAL);
}

static void make_communicator(void) {
    MPI_Comm comm;
    MPI_Group group;
    MPI_Comm_create(WORLD, common, &comm);
    CHECK((comm == MPI_COMM_NULL) == (rank == 0));
    if (rank == 0)
        return;
    MPI_Comm_group(comm, &group);
    CHECK(relation(group, common) == MPI_IDENT && rank_in(comm) == 2 - rank);
    MPI_Group_free(&group);
    MPI_Comm_free(&comm);
}

int main(void) {
    begin();
    CHECK(ranks == 3);
    MPI_Group parent;
    MPI_Comm_group(WORLD, &world);
    MPI_Comm_group(steering, &parent);
    MPI_Group_incl(parent, 1, (int[]){0}, &first);
    MPI_Group_excl(parent, 1, (int[]){0}, &others);
    MPI_Group_range_incl(parent, 1, (int[][3]){{2, 0, -1}}, &reversed);
    MPI_Group_union(others, first, &rotated);
    MPI_Group_intersection(reversed, others, &common);
    MPI_Group_difference(first, parent, &none);
    MPI_Group_free(&parent);
    run_stages(nothing, check_groups, make_communicator);
    return end();
}
