/* replace MIB ...: keeps a file disk/dataN of that size for each argument. In stage N it replaces the Nth, removing the
 * old one first, or with a negative size rewrites it in place. Each file tells which stage has written it. */
#include "stages.h"

static void write_data(int number, size_t bytes, int flags) {
    int fd = OK(open(format("disk/data%d", number), O_WRONLY | O_CREAT | flags, 0600));
    char *data = map(bytes, READ_WRITE, MAP_PRIVATE, -1);
    memset(data, 'a' + stage, bytes);
    CHECK(write(fd, data, bytes) == (ssize_t)bytes);
    munmap(data, bytes);
    close(fd);
}

int main(int argc, char **argv) {
    for (int number = 1; number < argc; number++)
        write_data(number, abs(atoi(argv[number])) * MIB, O_EXCL);
    while (next_stage()) {
        for (int number = 1; number < argc; number++)
            CHECK(*read_file(format("disk/data%d", number)) == 'a' + (number < stage ? number : 0));
        int size = stage < argc ? atoi(argv[stage]) : 0;
        if (size > 0)
            OK(unlink(format("disk/data%d", stage)));
        if (size)
            write_data(stage, abs(size) * MIB, size > 0 ? O_EXCL : O_TRUNC);
    }
    return passed();
}
