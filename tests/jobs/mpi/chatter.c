/* Every rank prints "RANK ROUND" in every round, so that a checkpoint finds lines on their way through the launcher.
 * The number of rounds goes to the file `rounds`. */
#include "ranks.h"

static int forwarded;

static void speak(void) {
    dprintf(forwarded, "%d %d\n", rank, rounds);
    pass_along();
}

int main(void) {
    forwarded = OK(dup(STDOUT_FILENO));
    begin();
    run_rounds(speak);
    if (rank == 0)
        dprintf(OK(creat("rounds", 0644)), "%d", rounds);
    return end();
}
