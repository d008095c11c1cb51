/* The watch keeps its number, which is not the first, and its mask. */
#include "stages.h"
#include <sys/inotify.h>

int main(void) {
    _Alignas(struct inotify_event) char buffer[PAGE];
    struct inotify_event *event = (void *)buffer;
    OK(mkdir("watched", 0700));
    write_file("watched/file", "");
    int fd = OK(inotify_init1(IN_NONBLOCK));
    OK(inotify_rm_watch(fd, OK(inotify_add_watch(fd, "watched/file", IN_DELETE_SELF))));
    OK(read(fd, buffer, sizeof buffer));
    int number = OK(inotify_add_watch(fd, "watched", IN_ATTRIB));
    while (next_stage()) {
        CHECK(file_is("watched/file", "") && !readable(fd));
        OK(utimensat(AT_FDCWD, "watched/file", NULL, 0));
        OK(read(fd, buffer, sizeof buffer));
        CHECK(event->wd == number && event->mask == IN_ATTRIB && !strcmp(event->name, "file"));
    }
    return passed();
}
