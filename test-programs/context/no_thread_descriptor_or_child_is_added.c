/* The program is alone in its process, and may close every descriptor that it does not know. */
#include "stages.h"

static int entries(const char *path) {
    int count = 0;
    DIR *folder = opendir(path);
    for (struct dirent *entry; (entry = readdir(folder));)
        count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

int main(void) {
    do {
        CHECK(entries("/proc/self/task") == 1);
        CHECK(entries("/proc/self/fd") == 4); /* The standard streams, and the folder being read. */
        FAILS(waitpid(-1, NULL, WNOHANG | __WALL), ECHILD);
        CHECK(strstr(read_file("/proc/self/status"), "TracerPid:\t0\n"));
        for (int fd = 3; fd < 1024; fd++)
            close(fd);
    } while (next_stage());
    return passed();
}
