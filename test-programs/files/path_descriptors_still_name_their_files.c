/* O_PATH descriptors can be neither read nor sought, and one names a link that leads nowhere. */
#include "stages.h"

int main(void) {
    char target[16];
    OK(mkdir("folder", 0700));
    write_file("folder/file", "text");
    OK(symlink("nowhere", "link"));
    int folder = OK(open("folder", O_PATH | O_DIRECTORY)), file = OK(open("folder/file", O_PATH));
    int link = OK(open("link", O_PATH | O_NOFOLLOW));
    while (next_stage()) {
        int inside = OK(openat(folder, "file", O_RDONLY));
        CHECK(reads_exactly(inside, "text") && stat_of(inside).st_ino == stat_of(file).st_ino);
        close(inside);
        FAILS(read(file, target, 1), EBADF);
        CHECK(readlinkat(link, "", target, sizeof target) == sizeof "nowhere" - 1);
    }
    return passed();
}
