/* The names are awkward for whatever parses /proc. */
#include "stages.h"

static const char *const names[] = {"fifteen letters", "a) R 1 (b", "two\nlines", "\xff\\", ""};

static void check_name(const char *wanted) {
    char name[16];
    CHECK(pthread_getname_np(pthread_self(), name, sizeof name) == 0 && !strcmp(name, wanted));
}

static void *keep_name(void *number) {
    OK(prctl(PR_SET_NAME, names[(intptr_t)number]));
    sit_out();
    check_name(names[(intptr_t)number]);
    return NULL;
}

int main(void) {
    OK(prctl(PR_SET_NAME, "main) Z ("));
    run_threads(COUNT(names), keep_name);
    check_name("main) Z (");
    return passed();
}
