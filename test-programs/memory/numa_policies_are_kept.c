/* Threads and mappings have policies of their own, or none. The last stage is followed by no check of them. */
#include "stages.h"
#include <linux/mempolicy.h>

enum { NODE_BITS = 1024 };
static unsigned long allowed[NODE_BITS / 64], none[NODE_BITS / 64];
static atomic_int checked_stage = -1;

/* Of the calling thread where `address` is null. */
static bool policy_is(void *address, int wanted, unsigned long *wanted_nodes) {
    int mode;
    unsigned long nodes[NODE_BITS / 64];
    OK(syscall(SYS_get_mempolicy, &mode, nodes, NODE_BITS, address, address ? MPOL_F_ADDR : 0));
    return mode == wanted && !memcmp(nodes, wanted_nodes, sizeof nodes);
}

static void *without_policy(void *unused) {
    OK(syscall(SYS_set_mempolicy, MPOL_DEFAULT, NULL, 0));
    for (; !over; usleep(2000))
        if (checked_stage < *(volatile int *)&stage) {
            CHECK(policy_is(NULL, MPOL_DEFAULT, none));
            checked_stage++;
        }
    return NULL;
}

int main(void) {
    OK(syscall(SYS_get_mempolicy, NULL, allowed, NODE_BITS, NULL, MPOL_F_MEMS_ALLOWED));
    OK(syscall(SYS_set_mempolicy, MPOL_INTERLEAVE, allowed, NODE_BITS));
    char *private = map_noise(3 * PAGE, 1), *shared = map(2 * PAGE, READ_WRITE, MAP_SHARED, -1);
    OK(syscall(SYS_mbind, private, PAGE, MPOL_BIND | MPOL_F_STATIC_NODES, allowed, NODE_BITS, 0));
    OK(syscall(SYS_mbind, private + 2 * PAGE, PAGE, MPOL_LOCAL, NULL, 0, 0));
    OK(syscall(SYS_mbind, shared + PAGE, PAGE, MPOL_BIND, allowed, NODE_BITS, 0));
    pthread_t other = spawn(without_policy, 0);
    UNTIL(checked_stage == stage);
    while (next_stage()) {
        CHECK(policy_is(NULL, MPOL_INTERLEAVE, allowed));
        CHECK(policy_is(private, MPOL_BIND | MPOL_F_STATIC_NODES, allowed));
        CHECK(policy_is(private + PAGE, MPOL_DEFAULT, none) && policy_is(private + 2 * PAGE, MPOL_LOCAL, none));
        CHECK(policy_is(shared, MPOL_DEFAULT, none) && policy_is(shared + PAGE, MPOL_BIND, allowed));
        UNTIL(checked_stage == stage);
    }
    join(other);
    CHECK(holds(private, 3 * PAGE, 1));
    return passed();
}
