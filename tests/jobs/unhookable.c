/* Makes directories by an instruction that a jump leads straight to, which leaves no room for a hook. */
#include "stages.h"

void work(int step) {
    long result = SYS_mkdir;
    __asm__ volatile("jmp 1f; 1: syscall"
                     : "+a"(result)
                     : "D"(format("step%d", step)), "S"(0700)
                     : "rcx", "r11", "memory");
    CHECK(result == 0);
}

int main(void) {
    while (next_stage())
        work(stage);
    return passed();
}
