#include "ranks.h"

static MPI_Comm handled, returning, last_comm;
static int own_class, own_code, last_code, calls;

static void record(MPI_Comm *comm, int *code, ...) {
    last_comm = *comm;
    last_code = *code;
    calls++;
}

static int class_of(int code) {
    int class;
    MPI_Error_class(code, &class);
    return class;
}

static int send_to_nobody(MPI_Comm comm) { return MPI_Send(&rank, 1, MPI_INT, ranks, 0, comm); }

static void provoke(void) {
    char text[MPI_MAX_ERROR_STRING];
    int length;
    MPI_Comm heir;
    MPI_Comm_dup(handled, &heir);
    dawdle();
    CHECK(class_of(send_to_nobody(returning)) == MPI_ERR_RANK);
    CHECK(class_of(send_to_nobody(heir)) == MPI_ERR_RANK && last_comm == heir && class_of(last_code) == MPI_ERR_RANK);
    MPI_Comm_call_errhandler(handled, own_code);
    CHECK(last_comm == handled && last_code == own_code && calls == 2 * (rounds + 1));
    MPI_Error_string(own_code, text, &length);
    CHECK(class_of(own_code) == own_class && !strcmp(text, "out of tea"));
    MPI_Comm_free(&heir);

    MPI_Errhandler handler;
    MPI_Comm_get_errhandler(WORLD, &handler);
    CHECK(handler == MPI_ERRORS_ARE_FATAL);
    MPI_Errhandler_free(&handler);
}

static void send_too_much(void) { MPI_Send((int[2]){0}, 2, MPI_INT, right, 1, returning); }

static void receive_too_little(void) {
    int got[2] = {-1, -1};
    CHECK(class_of(MPI_Recv(got, 1, MPI_INT, left, 1, returning, MPI_STATUS_IGNORE)) == MPI_ERR_TRUNCATE);
    CHECK(got[1] == -1);
}

int main(void) {
    begin();
    MPI_Errhandler handler;
    MPI_Comm_dup(WORLD, &handled);
    MPI_Comm_dup(WORLD, &returning);
    MPI_Comm_create_errhandler(record, &handler);
    MPI_Comm_set_errhandler(handled, handler);
    MPI_Errhandler_free(&handler);
    MPI_Comm_set_errhandler(returning, MPI_ERRORS_RETURN);
    MPI_Add_error_class(&own_class);
    MPI_Add_error_code(own_class, &own_code);
    MPI_Add_error_string(own_code, "out of tea");
    run_stages(send_too_much, provoke, receive_too_little);
    return end();
}
