#include "ranks.h"

static MPI_Session session;
static MPI_Comm everyone;

static MPI_Comm from_process_set(const char *tag) {
    MPI_Group group;
    MPI_Comm comm;
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, tag, MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Group_free(&group);
    return comm;
}

static void add_up(void) {
    MPI_Comm fresh = from_process_set("fresh");
    int own = value(rank, rounds, 0), sums[2];
    MPI_Allreduce(&own, &sums[0], 1, MPI_INT, MPI_SUM, everyone);
    MPI_Allreduce(&own, &sums[1], 1, MPI_INT, MPI_SUM, fresh);
    CHECK(sums[0] == sum_of_values(ranks, rounds, 0) && sums[1] == sums[0]);
    MPI_Comm_free(&fresh);
}

int main(void) {
    /* The session starts the library, and outlasts the world. */
    MPI_Info wishes;
    MPI_Info_create(&wishes);
    MPI_Info_set(wishes, "thread_level", "MPI_THREAD_MULTIPLE");
    MPI_Session_init(wishes, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Info_free(&wishes);
    begin();
    everyone = from_process_set("lasting");
    run_rounds(add_up);
    MPI_Comm_free(&everyone);
    int status = end();
    CHECK(MPI_Session_finalize(&session) == MPI_SUCCESS && session == MPI_SESSION_NULL);
    return status;
}
