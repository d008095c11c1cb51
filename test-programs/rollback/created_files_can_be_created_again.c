/* Each of these calls fails if a lost stage's work is still there. */
#include "stages.h"

int main(void) {
    write_file("original", "text");
    OK(mkdir("temporary", 0700));
    while (next_stage()) {
        OK(mkdir(format("step%d", stage), 0700));
        close(OK(open(format("step%d/result", stage), O_WRONLY | O_CREAT | O_EXCL, 0600)));
        OK(symlink("original", format("soft%d", stage)));
        OK(link("original", format("hard%d", stage)));
        OK(mkfifo(format("fifo%d", stage), 0600));
        close(OK(mkstemp(format("temporary/XXXXXX"))));
        struct dirent **names;
        CHECK(scandir("temporary", &names, NULL, NULL) == 2 + stage);
    }
    return passed();
}
