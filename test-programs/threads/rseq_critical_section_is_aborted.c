/* A thread lives inside a restartable sequence. The kernel clears rseq_cs when it finds the thread elsewhere, so a
 * thread that is taken out and put back without an abort sees it cleared from inside. */
#include "stages.h"
#include <sys/rseq.h>

static void stay_inside(int unused) {
    struct rseq *area = (void *)((char *)__builtin_thread_pointer() + __rseq_offset);
    CHECK(__rseq_size);
    __asm__ goto(".pushsection .data; .balign 32\n"
                 "0: .long 0, 0; .quad 1f, 2f - 1f, 3f\n"
                 ".popsection\n"
                 "lea 0b(%%rip), %%rax; mov $1000000, %%ecx; mov %%rax, %[section]\n"
                 "1: cmpq $0, %[section]; je %l[unprotected]; dec %%ecx; jnz 1b\n"
                 "2: jmp 3f; .long %c[signature]\n"
                 "3:"
                 :
                 : [section] "m"(area->rseq_cs), [signature] "i"(RSEQ_SIG)
                 : "rax", "rcx", "cc", "memory"
                 : unprotected);
    return;
unprotected:
    CHECK(!"the section was aborted");
}

int main(void) {
    repeat_through_stages(1, stay_inside);
    return passed();
}
