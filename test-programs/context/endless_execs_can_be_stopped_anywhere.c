/* The program does nothing but replace itself, from its main thread or another, so checkpoints find it in exec or in
 * the dynamic loader. */
#include "stages.h"

static void *exec_from_thread(void *unused) { exec_again(); }

int main(int argc, char **argv) {
    bool from_thread = token & 1; /* Until `take_over`, the token is new to each image. */
    if (!take_over(argv) || try_gate())
        announce_stage();
    if (over)
        return passed();
    if (from_thread)
        join(spawn(exec_from_thread, 0));
    exec_again();
}
