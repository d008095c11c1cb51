#include "ranks.h"

static MPI_File file;

struct record {
    int owner, content;
};

/* One record of each rank in order, and then one of each in any order. */
static void append(void) {
    struct record record = {rank, value(rank, rounds, 0)};
    MPI_Offset position;
    MPI_File_write_ordered(file, &record, 2, MPI_INT, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    dawdle();
    MPI_File_write_shared(file, &record, 2, MPI_INT, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    MPI_File_get_position_shared(file, &position);
    CHECK(position == (rounds + 1) * ranks * 4);
}

static void check_file(void) {
    struct record record;
    int fd = OK(open("records", O_RDONLY));
    for (int half = 0; half < 2 * rounds; half++) {
        int seen = 0;
        for (int i = 0; i < ranks; i++) {
            CHECK(read(fd, &record, sizeof record) == sizeof record && (half % 2 || record.owner == i));
            CHECK(record.content == value(record.owner, half / 2, 0));
            seen |= 1 << record.owner;
        }
        CHECK(seen == (1 << ranks) - 1);
    }
    CHECK(read(fd, &record, 1) == 0);
}

int main(void) {
    begin();
    CHECK(MPI_File_open(WORLD, "records", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file) == MPI_SUCCESS);
    MPI_File_set_errhandler(file, MPI_ERRORS_ARE_FATAL);
    MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "native", MPI_INFO_NULL);
    run_rounds(append);
    MPI_File_close(&file);
    MPI_Barrier(WORLD);
    check_file();
    return end();
}
