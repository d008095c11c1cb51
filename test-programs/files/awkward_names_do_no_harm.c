/* /proc escapes some of these characters, and adds the same suffix to the names of removed files. */
#include "stages.h"

int main(void) {
    const char *names[] = {" two  spaces ", "new\nline", "back\\012slash", "kept (deleted)", "\xff\xfe", "計算 'é' $x"};
    int fds[COUNT(names)];
    char *mappings[COUNT(names)];
    for (int i = 0; i < COUNT(names); i++) {
        write_file(names[i], names[i]);
        fds[i] = OK(open(names[i], O_RDONLY));
        mappings[i] = map(PAGE, PROT_READ, MAP_SHARED, fds[i]);
    }
    all_stages();
    for (int i = 0; i < COUNT(names); i++)
        CHECK(reads_exactly(fds[i], names[i]) && !strcmp(mappings[i], names[i]) && stat_of(fds[i]).st_nlink == 1);
    return passed();
}
