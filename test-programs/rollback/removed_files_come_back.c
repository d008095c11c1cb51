/* Each stage uses up a folder with a file and a link in it. */
#include "stages.h"

int main(void) {
    struct stat status;
    for (int i = 1; i < 10; i++) {
        OK(mkdir(format("queue%d", i), 0700));
        write_file(format("queue%d/ticket", i), format("ticket %d", i));
        OK(chmod(format("queue%d/ticket", i), 0440));
        OK(symlink("ticket", format("queue%d/link", i)));
    }
    while (next_stage()) {
        CHECK(file_is(format("queue%d/link", stage), format("ticket %d", stage)));
        CHECK(stat(format("queue%d/ticket", stage), &status) == 0 && status.st_mode == (S_IFREG | 0440));
        OK(unlink(format("queue%d/link", stage)));
        OK(remove(format("queue%d/ticket", stage)));
        OK(rmdir(format("queue%d", stage)));
    }
    return passed();
}
