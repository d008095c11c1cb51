/* The names fill several of libc's buffers, so the rest comes from the kernel's position. A listing that has
 * come to its end stays there, even in a directory whose names have other positions by now. */
#include "stages.h"

enum { FILES = 1000, FILES_A_STAGE = 200 };
static int seen[FILES];

static bool list_one(DIR *folder) {
    struct dirent *entry = readdir(folder);
    if (entry && entry->d_name[0] != '.')
        seen[atoi(entry->d_name)]++;
    return entry;
}

int main(int argc, char **argv) {
    OK(mkdir("folder", 0700));
    for (int i = 0; i < FILES; i++)
        write_file(format("folder/%0150d", i), "");
    DIR *folder = opendir("folder");
    DIR *finished = opendir(argc > 1 ? argv[1] : "folder");
    while (readdir(finished))
        continue;
    do
        for (int i = 0; i < FILES_A_STAGE; i++)
            list_one(folder);
    while (next_stage());
    CHECK(!readdir(finished));
    while (list_one(folder))
        continue;
    for (int i = 0; i < FILES; i++)
        CHECK(seen[i] == 1);
    return passed();
}
