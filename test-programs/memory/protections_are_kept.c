/* Pages that the program cannot read at the moment still hold data. */
#include "stages.h"

static char *protected_noise(int protection) {
    char *page = map_noise(PAGE, protection);
    OK(mprotect(page, PAGE, protection));
    return page;
}

int main(void) {
    char *hidden = protected_noise(PROT_NONE), *frozen = protected_noise(PROT_READ);
    char *code = protected_noise(PROT_EXEC), *write_only = protected_noise(PROT_WRITE);
    while (next_stage()) {
        CHECK(fault_of(hidden, false) == SIGSEGV && fault_of(code, true) == SIGSEGV);
        CHECK(fault_of(frozen, true) == SIGSEGV && holds(frozen, PAGE, PROT_READ));
        CHECK(holds(write_only, PAGE, PROT_WRITE));
    }
    OK(mprotect(hidden, PAGE, PROT_READ));
    OK(mprotect(code, PAGE, PROT_READ));
    CHECK(holds(hidden, PAGE, PROT_NONE) && holds(code, PAGE, PROT_EXEC));
    return passed();
}
