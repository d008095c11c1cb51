/* A thread spins with noise in every vector and x87 register that this processor has. */
#include "stages.h"
#include <cpuid.h>
#include <fenv.h>

/* XSAVE components: x87, SSE, AVX, and the three of AVX-512. */
enum { COMPONENTS = 0xe7, X87_AT = 32, XMM_AT = 160, PRESENT_AT = 512, AREA = 4096 };

static _Alignas(64) char wanted[AREA], before[AREA], after[AREA], original[AREA];

static void prepare(uint64_t components) {
    __asm__ volatile("xsave %0" : "+m"(wanted) : "a"(components), "d"(0));
    wanted[4] = 0xff; /* Marks all eight x87 registers as in use. */
    fill(wanted + X87_AT, 8 * 16, 0);
    fill(wanted + XMM_AT, 16 * 16, 1);
    for (unsigned component = 2, size, offset, unused; component < 8; component++)
        if (components >> component & 1) {
            __cpuid_count(0xd, component, size, offset, unused, unused);
            fill(wanted + offset, size, component);
        }
    memcpy(wanted + PRESENT_AT, &components, sizeof components);
}

static void *spin(void *unused) {
    uint32_t enabled;
    __asm__("xgetbv" : "=a"(enabled) : "c"(0) : "edx");
    CHECK(fesetround(FE_UPWARD) == 0);
    prepare(enabled & COMPONENTS);
    __asm__ volatile("xsave %[original]; xrstor %[wanted]; xsave %[before]\n"
                     "lock incl %[set_up]\n"
                     "1: pause; cmpb $0, %[over]; je 1b\n"
                     "xsave %[after]; xrstor %[original]"
                     : [original] "+m"(original), [before] "+m"(before), [after] "+m"(after),
                       [set_up] "+m"(threads_set_up)
                     : [wanted] "m"(wanted), [over] "m"(over), "a"(enabled & COMPONENTS), "d"(0)
                     : "cc");
    CHECK(holds(after + XMM_AT, 16 * 16, 1) && !memcmp(before, after, AREA));
    CHECK(fegetround() == FE_UPWARD);
    return NULL;
}

int main(void) {
    run_threads(1, spin);
    CHECK(fegetround() == FE_TONEAREST);
    return passed();
}
