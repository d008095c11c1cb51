/* Messages keep their priorities, and the queue its name and limits. */
#include "stages.h"
#include <mqueue.h>

enum { SIZE = 32 };

static bool takes(mqd_t queue, const char *text, unsigned priority) {
    char got[SIZE + 1] = {0};
    unsigned found;
    return mq_receive(queue, got, SIZE, &found) >= 0 && !strcmp(got, text) && found == priority;
}

int main(void) {
    struct mq_attr limits = {.mq_maxmsg = 5, .mq_msgsize = SIZE};
    mqd_t queue = OK(mq_open(shared_name(), O_RDWR | O_CREAT | O_EXCL | O_NONBLOCK, 0600, &limits));
    OK(mq_send(queue, "low", 3, 1));
    OK(mq_send(queue, "0", 1, 9));
    while (next_stage()) {
        CHECK(takes(queue, format("%d", stage - 1), 9));
        mqd_t by_name = OK(mq_open(shared_name(), O_WRONLY));
        OK(mq_send(by_name, format("%d", stage), 1, 9));
        OK(mq_close(by_name));
        CHECK(mq_getattr(queue, &limits) == 0 && limits.mq_maxmsg == 5 && limits.mq_curmsgs == 2);
    }
    CHECK(takes(queue, format("%d", stage), 9) && takes(queue, "low", 1));
    OK(mq_unlink(shared_name()));
    return passed();
}
