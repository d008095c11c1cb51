/* The names fill several of libc's buffers, so the rest comes from the kernel's position. */
#include "stages.h"

enum { FILES = 1000, FILES_A_STAGE = 200 };
static int seen[FILES];

static bool list_one(DIR *folder) {
    struct dirent *entry = readdir(folder);
    if (entry && entry->d_name[0] != '.')
        seen[atoi(entry->d_name)]++;
    return entry;
}

int main(void) {
    OK(mkdir("folder", 0700));
    for (int i = 0; i < FILES; i++)
        write_file(format("folder/%0150d", i), "");
    DIR *folder = opendir("folder");
    do
        for (int i = 0; i < FILES_A_STAGE; i++)
            list_one(folder);
    while (next_stage());
    while (list_one(folder))
        continue;
    for (int i = 0; i < FILES; i++)
        CHECK(seen[i] == 1);
    return passed();
}
