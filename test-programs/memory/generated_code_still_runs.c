/* As a just-in-time compiler does: one page is sealed after writing, and one stays writable. */
#include "stages.h"

static void emit_return(char *code, int32_t value) {
    code[0] = 0xb8; /* mov $value, %eax */
    memcpy(code + 1, &value, sizeof value);
    code[5] = 0xc3; /* ret */
}

static int32_t call(char *code) { return ((int32_t(*)(void))code)(); }

int main(void) {
    char *sealed = map(PAGE, READ_WRITE, MAP_PRIVATE, -1), *live = map(PAGE, READ_WRITE | PROT_EXEC, MAP_PRIVATE, -1);
    emit_return(sealed, token);
    OK(mprotect(sealed, PAGE, PROT_READ | PROT_EXEC));
    emit_return(live, 0);
    while (next_stage()) {
        CHECK(call(sealed) == (int32_t)token && call(live) == stage - 1);
        emit_return(live, stage);
    }
    return passed();
}
