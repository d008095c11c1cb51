/* Checkpoints find threads holding the allocator's and the dynamic loader's locks. */
#include "stages.h"
#include <dlfcn.h>

static void allocate(void) {
    static __thread char *blocks[64];
    static __thread unsigned turn;
    int slot = turn++ % COUNT(blocks);
    CHECK(!blocks[slot] || holds(blocks[slot], 64, slot));
    free(blocks[slot]);
    blocks[slot] = malloc(64 + noise(turn) % MIB);
    fill(blocks[slot], 64, slot);
}

static void load(void) {
    void *library = dlopen("libresolv.so.2", RTLD_NOW);
    CHECK(library);
    unsigned (*get16)(const char *) = dlsym(library, "ns_get16");
    CHECK(get16 && get16("\1\2") == 0x102 && dlclose(library) == 0);
}

static void churn(int thread) { thread ? allocate() : load(); }

int main(void) {
    repeat_through_stages(2, churn);
    return passed();
}
