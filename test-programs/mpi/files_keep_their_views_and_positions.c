#include "ranks.h"

enum { HEADER = 24, MODE = MPI_MODE_CREATE | MPI_MODE_EXCL | MPI_MODE_RDWR };

static MPI_File file;

static void append(void) {
    int record[SHORT];
    MPI_Offset position;
    MPI_Request request;
    MPI_File_get_position(file, &position);
    CHECK(position == rounds * SHORT);
    compose(record, SHORT, rank, rounds);
    if (rounds % 3 == 0) {
        MPI_File_write(file, record, SHORT, MPI_INT, MPI_STATUS_IGNORE);
    } else if (rounds % 3 == 1) {
        MPI_File_write_all(file, record, SHORT, MPI_INT, MPI_STATUS_IGNORE);
    } else {
        MPI_File_iwrite(file, record, SHORT, MPI_INT, &request);
        dawdle();
        await(&request);
    }
}

static void read_back(void) {
    int mode, record[SHORT];
    MPI_File_get_amode(file, &mode);
    MPI_File_read_at(file, 0, record, SHORT, MPI_INT, MPI_STATUS_IGNORE);
    CHECK(mode == MODE && reads(record, SHORT, rank, 0));
}

/* The ranks' records alternate, and nothing is left of rounds that a crash has undone. */
static void check_file(void) {
    int record[SHORT], fd = OK(open("records", O_RDONLY));
    OK(lseek(fd, HEADER, SEEK_SET));
    for (int i = 0; i < rounds * ranks; i++)
        CHECK(read(fd, record, sizeof record) == sizeof record && reads(record, SHORT, i % ranks, i / ranks));
    CHECK(read(fd, record, 1) == 0);
}

int main(void) {
    begin();
    MPI_Datatype record, slot;
    MPI_Type_contiguous(SHORT, MPI_INT, &record);
    MPI_Type_create_resized(record, 0, ranks * SHORT * sizeof(int), &slot);
    MPI_Type_commit(&slot);
    CHECK(MPI_File_open(WORLD, "records", MODE, MPI_INFO_NULL, &file) == MPI_SUCCESS);
    MPI_File_set_errhandler(file, MPI_ERRORS_ARE_FATAL);
    MPI_File_set_view(file, HEADER + rank * SHORT * sizeof(int), MPI_INT, slot, "native", MPI_INFO_NULL);
    MPI_Type_free(&record);
    MPI_Type_free(&slot);
    run_stages(nothing, append, read_back);
    MPI_File_close(&file);
    MPI_Barrier(WORLD);
    check_file();
    return end();
}
