/* Both differ from those of whoever restarts the job. */
#include "stages.h"

int main(void) {
    const char *folder = "a folder\n(deleted)";
    OK(mkdir(folder, 0700));
    OK(chdir(folder));
    gate_folder = "..";
    char *path = getcwd(NULL, 0);
    umask(0135);
    while (next_stage())
        CHECK(!strcmp(getcwd(NULL, 0), path) && umask(0135) == 0135);
    return passed();
}
