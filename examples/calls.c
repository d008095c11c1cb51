/* Adds up 1 to 1000, with a checkpoint half way.
 *
 *     cc -I api/c examples/calls.c -o calls
 */

#include <ckpt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SCRATCH_BYTES = 1 << 20, STRIDE = 1024 };

static void say(const char *line)
{
    puts(line);
    fflush(stdout);
}

static void on_restart(void *unused)
{
    (void)unused;
    say("hook");
}

int main(void)
{
    unsigned char *scratch = (unsigned char *)malloc(SCRATCH_BYTES);
    unsigned long sum = 0;
    size_t step, i;

    if (!scratch || ckpt_on(CKPT_ON_RESTART, on_restart, NULL) != 0 || ckpt_exclude(scratch, SCRATCH_BYTES) != 0)
        return 1;

    for (step = 1; step <= 1000; step++) {
        /* A restart between filling the scratch memory and reading it would find zeros. */
        ckpt_hold();
        memset(scratch, 1, step * STRIDE);
        for (i = 0; i < step; i++)
            sum += scratch[i * STRIDE];
        ckpt_release();

        if (step == 500 && ckpt_checkpoint() == CKPT_RESTARTED)
            say("restarted");
    }

    /* malloc may use the memory again, for data that matters. */
    ckpt_exclude(scratch, 0);
    free(scratch);
    printf("sum %lu\n", sum);
    return fflush(stdout) != 0;
}
