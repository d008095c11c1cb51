/* Every signal that a program may use keeps its handler, flags and mask, or stays ignored or at its default. */
#include "stages.h"

static volatile sig_atomic_t last;

static void note(int number) { last = number; }

int main(void) {
    int flags[] = {0, SA_RESTART, SA_NODEFER, SA_ONSTACK | SA_RESTART, SA_NOCLDSTOP};
    struct sigaction wanted[NSIG], found;
    bool usable[NSIG];
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action = {.sa_mask = only(number % 8 + 1), .sa_flags = flags[number % COUNT(flags)]};
        action.sa_handler = number % 7 == 6 ? SIG_IGN : number % 7 == 4 ? SIG_DFL : note;
        usable[number] = sigaction(number, &action, NULL) == 0 && sigaction(number, NULL, &wanted[number]) == 0;
    }
    while (next_stage())
        for (int number = 1; number < NSIG; number++) {
            if (!usable[number])
                continue;
            OK(sigaction(number, NULL, &found));
            CHECK(found.sa_handler == wanted[number].sa_handler && found.sa_flags == wanted[number].sa_flags);
            CHECK(!memcmp(&found.sa_mask, &wanted[number].sa_mask, NSIG / 8));
            if (found.sa_handler == note)
                CHECK(raise(number) == 0 && last == number);
        }
    return passed();
}
