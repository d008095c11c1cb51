#include "ranks.h"

static MPI_Comm comm;
static MPI_Datatype type;
static MPI_Info info, copy;

static bool says(MPI_Info object, const char *key, const char *wanted) {
    char text[64];
    int found;
    MPI_Info_get(object, key, sizeof text - 1, text, &found);
    return wanted ? found && !strcmp(text, wanted) : !found;
}

static char *label(const char *kind) { return format("%s %d", kind, value(rank, left_in, 0)); }

static void rename_all(void) {
    MPI_Comm_set_name(WORLD, label("world"));
    MPI_Comm_set_name(comm, label("comm"));
    MPI_Type_set_name(type, label("type"));
    MPI_Info_set(info, "changing", label("info"));
}

static void check_all(void) {
    char name[MPI_MAX_OBJECT_NAME], key[MPI_MAX_INFO_KEY + 1];
    int length, keys;
    MPI_Comm_get_name(WORLD, name, &length);
    CHECK(!strcmp(name, label("world")) && length == (int)strlen(name));
    MPI_Comm_get_name(comm, name, &length);
    CHECK(!strcmp(name, label("comm")));
    MPI_Comm_get_name(MPI_COMM_SELF, name, &length);
    CHECK(!strcmp(name, "MPI_COMM_SELF"));
    MPI_Type_get_name(type, name, &length);
    CHECK(!strcmp(name, label("type")));

    MPI_Info_get_nkeys(info, &keys);
    MPI_Info_get_nthkey(info, 0, key);
    CHECK(keys == 2 && !strcmp(key, "fixed"));
    CHECK(says(info, "fixed", "yes") && says(info, "changing", label("info")) && says(info, "deleted", NULL));
    CHECK(says(copy, "deleted", "not here") && says(copy, "changing", NULL));
    MPI_Info hints;
    MPI_Comm_get_info(comm, &hints);
    CHECK(says(hints, "mpi_assert_no_any_source", "true"));
    MPI_Info_free(&hints);
}

int main(void) {
    begin();
    MPI_Info hints;
    MPI_Info_create(&hints);
    MPI_Info_set(hints, "mpi_assert_no_any_source", "true");
    MPI_Comm_dup_with_info(WORLD, hints, &comm);
    MPI_Info_free(&hints);
    MPI_Type_contiguous(2, MPI_INT, &type);
    MPI_Info_create(&info);
    MPI_Info_set(info, "fixed", "yes");
    MPI_Info_set(info, "deleted", "not here");
    MPI_Info_dup(info, &copy);
    MPI_Info_delete(info, "deleted");
    run_stages(rename_all, check_all, check_all);
    return end();
}
