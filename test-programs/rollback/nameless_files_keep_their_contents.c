/* One file is removed while open twice and mapped, and one has never had a name. */
#include "stages.h"

int main(void) {
    char page[PAGE];
    int removed = noise_file("scratch", PAGE, 0), again = OK(open("scratch", O_RDONLY));
    char *mapped = map(PAGE, READ_WRITE, MAP_SHARED, removed);
    OK(unlink("scratch"));
    int temporary = OK(open(".", O_TMPFILE | O_RDWR, 0600));
    while (next_stage()) {
        CHECK(pread(again, page, PAGE, 0) == PAGE && holds(page, PAGE, stage - 1));
        fill(mapped, PAGE, stage);
        CHECK(!exists("scratch") && stat_of(removed).st_nlink == 0);
        put(temporary, "x");
        CHECK(stat_of(temporary).st_size == stage);
    }
    OK(linkat(AT_FDCWD, format("/proc/self/fd/%d", temporary), AT_FDCWD, "published", AT_SYMLINK_FOLLOW));
    CHECK(strlen(read_file("published")) == (size_t)stage);
    return passed();
}
