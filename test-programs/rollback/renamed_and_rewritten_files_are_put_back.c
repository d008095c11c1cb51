/* Each stage replaces one file by a rename, rewrites another in place, swaps two, and renames a folder in use. */
#include "stages.h"

int main(void) {
    write_file("replaced", "0");
    write_file("rewritten", "0");
    write_file("left", "0");
    write_file("right", "1");
    OK(mkdir("folder0", 0700));
    int inside = OK(open("folder0/open", O_WRONLY | O_CREAT, 0600));
    while (next_stage()) {
        CHECK(file_is("replaced", format("%d", stage - 1)) && file_is("rewritten", format("%d", stage - 1)));
        write_file("draft", format("%d", stage));
        OK(rename("draft", "replaced"));
        write_file("rewritten", format("%d", stage));
        OK(renameat2(AT_FDCWD, "left", AT_FDCWD, "right", RENAME_EXCHANGE));
        CHECK(file_is("left", format("%d", stage % 2)));
        OK(rename(format("folder%d", stage - 1), format("folder%d", stage)));
        put(inside, "x");
        CHECK(strlen(read_file(format("folder%d/open", stage))) == (size_t)stage);
    }
    return passed();
}
