/* A thread is stopped outside any system call, so even rcx and r11 are live, as is the space below its stack. */
#include "stages.h"

#define REGISTERS "rax, rbx, rcx, rdx, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15"
enum { REGISTER_COUNT = 14, RED_ZONE = 128, DIRECTION_FLAG = 1 << 10 };

static uint64_t registers[REGISTER_COUNT], red_zone[RED_ZONE / 8], flags;

static void *spin(void *unused) {
    fill(registers, sizeof registers, 1);
    fill(red_zone, sizeof red_zone, 2);
    __asm__ volatile("sub $256, %%rsp\n"
                     "lea %[red_zone], %%rsi; lea -128(%%rsp), %%rdi; mov $128, %%ecx; rep movsb\n"
                     ".set at, 0; .irp name, " REGISTERS "\n mov at+%[registers], %%\\name; .set at, at+8; .endr\n"
                     "std; lock incl %[set_up]\n"
                     "1: pause; cmpb $0, %[over]; je 1b\n"
                     ".set at, 0; .irp name, " REGISTERS "\n mov %%\\name, at+%[registers]; .set at, at+8; .endr\n"
                     "lea -128(%%rsp), %%rsp; mov %%rsp, %%rsi; pushf; popq %[flags]; cld\n"
                     "lea %[red_zone], %%rdi; mov $128, %%ecx; rep movsb\n"
                     "add $384, %%rsp"
                     : [registers] "+m"(registers), [red_zone] "+m"(red_zone), [flags] "=m"(flags),
                       [set_up] "+m"(threads_set_up)
                     : [over] "m"(over)
                     : "rax", "rbx", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15",
                       "cc");
    CHECK(holds(registers, sizeof registers, 1) && holds(red_zone, sizeof red_zone, 2) && flags & DIRECTION_FLAG);
    return NULL;
}

int main(void) {
    run_threads(1, spin);
    return passed();
}
