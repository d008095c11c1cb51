#include "ranks.h"

enum { HELD, RETURNED, GO_ON };

static void send_until_told(void) {
    int data[SHORT];
    for (int more = true; more; stage++) {
        MPI_Ssend(compose(data, SHORT, rank, stage), SHORT, MPI_INT, 0, HELD, WORLD);
        MPI_Send(NULL, 0, MPI_INT, 0, RETURNED, WORLD);
        MPI_Recv(&more, 1, MPI_INT, 0, GO_ON, WORLD, MPI_STATUS_IGNORE);
    }
}

static void receive_once_a_stage(void) {
    for (int more = true; more;) {
        int sent_in = stage, returned;
        MPI_Probe(1, HELD, WORLD, MPI_STATUS_IGNORE);
        announce_stage();
        do {
            dawdle();
            MPI_Iprobe(1, RETURNED, WORLD, &returned, MPI_STATUS_IGNORE);
            CHECK(!returned);
        } while (!try_gate() && !over);
        expect(SHORT, 1, HELD, sent_in);
        expect(0, 1, RETURNED, 0);
        more = !over;
        MPI_Send(&more, 1, MPI_INT, 1, GO_ON, WORLD);
    }
}

int main(void) {
    begin();
    rank == 0 ? receive_once_a_stage() : send_until_told();
    return end();
}
