#include "ranks.h"

static MPI_Comm comm;
static MPI_Datatype type;
static int comm_key, type_key, self_key, copies, deletions, *tag_limit;
static bool finalizing_was_seen;

static int copy_from_comm(MPI_Comm from, int key, void *state, void *old, void *new, int *keep) {
    CHECK(from == comm && key == comm_key && state == &copies && rank_in(from) == rank);
    copies++;
    *(char **)new = (char *)old + 1;
    *keep = true;
    return MPI_SUCCESS;
}

static int delete_from_comm(MPI_Comm from, int key, void *attribute, void *state) {
    CHECK(from != comm && key == comm_key && attribute == (char *)&comm + 1 && state == &copies);
    deletions++;
    return MPI_SUCCESS;
}

static int delete_from_type(MPI_Datatype from, int key, void *attribute, void *state) {
    CHECK(from != type && key == type_key && attribute == &type && !state);
    deletions++;
    return MPI_SUCCESS;
}

/* Libraries use an attribute of MPI_COMM_SELF to clean up, so a checkpoint must not look like the end. */
static int delete_from_self(MPI_Comm from, int key, void *attribute, void *state) {
    CHECK(over && !finalizing_was_seen && from == MPI_COMM_SELF && attribute == &self_key);
    MPI_Barrier(WORLD);
    finalizing_was_seen = true;
    return MPI_SUCCESS;
}

static void *attribute_of(MPI_Comm owner, int key) {
    void *attribute;
    int found;
    MPI_Comm_get_attr(owner, key, &attribute, &found);
    return found ? attribute : NULL;
}

static void copy_and_free(void) {
    MPI_Comm comm_copy;
    MPI_Datatype type_copy;
    void *attribute;
    int found;
    MPI_Comm_dup(comm, &comm_copy);
    MPI_Type_dup(type, &type_copy);
    dawdle();
    CHECK(attribute_of(comm, comm_key) == &comm && attribute_of(comm_copy, comm_key) == (char *)&comm + 1);
    CHECK(!attribute_of(WORLD, comm_key) && *(int *)attribute_of(WORLD, MPI_TAG_UB) == *tag_limit);
    MPI_Type_get_attr(type_copy, type_key, &attribute, &found);
    CHECK(found && attribute == &type);
    MPI_Comm_free(&comm_copy);
    MPI_Type_free(&type_copy);
    CHECK(copies == rounds + 1 && deletions == 2 * copies);
}

int main(void) {
    begin();
    MPI_Comm_dup(WORLD, &comm);
    MPI_Type_contiguous(2, MPI_INT, &type);
    MPI_Comm_create_keyval(copy_from_comm, delete_from_comm, &comm_key, &copies);
    MPI_Type_create_keyval(MPI_TYPE_DUP_FN, delete_from_type, &type_key, NULL);
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, delete_from_self, &self_key, NULL);
    MPI_Comm_set_attr(comm, comm_key, &comm);
    MPI_Type_set_attr(type, type_key, &type);
    MPI_Comm_set_attr(MPI_COMM_SELF, self_key, &self_key);
    MPI_Comm_free_keyval(&self_key);
    /* A pointer into the library, which the program may keep. */
    tag_limit = attribute_of(WORLD, MPI_TAG_UB);
    run_rounds(copy_and_free);
    CHECK(*tag_limit >= 32767);
    int status = end();
    CHECK(finalizing_was_seen);
    return status;
}
