/* Private pages that parent and child once shared part at each stage, while their open file stays shared. */
#include "stages.h"

static char *memory;
static int input;

static void diverge(void) {
    while (next_step()) {
        CHECK(holds(memory, MIB, stage - 1) && yields(input, "c"));
        fill(memory, MIB, stage);
    }
}

int main(void) {
    write_file("input", "cpcpcpcpcpcpcpcp");
    input = OK(open("input", O_RDONLY));
    memory = map_noise(MIB, 0);
    struct worker child = hire(diverge);
    while (next_stage()) {
        step(child);
        CHECK(holds(memory, MIB, 0) && yields(input, "p"));
    }
    dismiss(child);
    return passed();
}
