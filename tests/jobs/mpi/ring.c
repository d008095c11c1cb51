/* ring [WORD]: passes messages round a ring. WORD goes to the file `wordRANK` at the end. If the file `input` exists,
 * the last rank reads it. If `exit` or `abort` exists at the end, the last rank does that, with status 7. */
#include "ranks.h"

int main(int count, char **arguments) {
    MPI_Init(&count, &arguments);
    begin();
    bool last = rank == ranks - 1;
    if (last && exists("input"))
        CHECK(*read_file("input"));
    run_rounds(pass_along);
    if (count > 1)
        dprintf(OK(creat(format("word%d", rank), 0644)), "%s", arguments[1]);
    if (last && exists("abort"))
        MPI_Abort(WORLD, 7);
    end();
    return last && exists("exit") ? 7 : 0;
}
