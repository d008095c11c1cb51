/* Datagram and sequenced-packet pairs hold several messages, empty ones and a large one among them. */
#include "stages.h"

enum { LARGE = 100000 };

int main(void) {
    int types[] = {SOCK_DGRAM, SOCK_SEQPACKET}, pairs[COUNT(types)][2];
    const char *messages[] = {"", "two", "", "four"};
    for (int i = 0; i < COUNT(types); i++) {
        OK(socketpair(AF_UNIX, types[i] | SOCK_NONBLOCK, 0, pairs[i]));
        for (int message = 0; message < COUNT(messages); message++)
            put(pairs[i][0], messages[message]);
        CHECK(write(pairs[i][0], map_noise(LARGE, i), LARGE) == LARGE);
        put(pairs[i][1], "0");
        OK(recv(pairs[i][1], NULL, 0, MSG_PEEK));
    }
    while (next_stage())
        for (int i = 0; i < COUNT(types); i++) {
            CHECK(reads_exactly(pairs[i][0], format("%d", stage - 1)));
            put(pairs[i][1], format("%d", stage));
        }
    for (int i = 0; i < COUNT(types); i++) {
        static char got[2 * LARGE];
        for (int message = 0; message < COUNT(messages); message++)
            CHECK(reads_exactly(pairs[i][1], messages[message]));
        CHECK(read(pairs[i][1], got, sizeof got) == LARGE && holds(got, LARGE, i) && !readable(pairs[i][1]));
    }
    return passed();
}
