/* Small blocks come from the program break, which the kernel and the allocator must still agree on. */
#include "stages.h"

enum { BLOCK = 8192, BLOCKS_A_STAGE = 200 };

struct block {
    struct block *next;
    char data[BLOCK];
};

int main(void) {
    struct block *newest = NULL;
    int count = 0;
    do {
        char *before = sbrk(0);
        CHECK((char *)syscall(SYS_brk, 0) == before);
        for (int i = 0; i < BLOCKS_A_STAGE; i++) {
            struct block *block = malloc(sizeof *block);
            block->next = newest;
            fill(block->data, BLOCK, count++);
            newest = block;
        }
        CHECK((char *)sbrk(0) > before);
    } while (next_stage());

    char *top = sbrk(0);
    for (struct block *next; newest; newest = next) {
        CHECK(holds(newest->data, BLOCK, --count));
        next = newest->next;
        free(newest);
    }
    CHECK((char *)sbrk(0) < top);
    return passed();
}
