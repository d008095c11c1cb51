/* Both are written through descriptors whose own names are gone. */
#include "stages.h"

int main(void) {
    OK(mkdir("far", 0700));
    int near = OK(open("draft", O_WRONLY | O_CREAT, 0600)), far = OK(open(".", O_TMPFILE | O_RDWR, 0600));
    OK(link("draft", "final"));
    OK(unlink("draft"));
    OK(linkat(AT_FDCWD, format("/proc/self/fd/%d", far), AT_FDCWD, "far/final", AT_SYMLINK_FOLLOW));
    while (next_stage()) {
        put(near, "x");
        put(far, "x");
        CHECK(strlen(read_file("final")) == (size_t)stage && strlen(read_file("far/final")) == (size_t)stage);
    }
    return passed();
}
