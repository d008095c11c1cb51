/* Messages keep their types and their order, and the queue its capacity. */
#include "stages.h"
#include <sys/msg.h>

static int queue;
static struct {
    long type;
    int value;
} message;

static void post(long type, int value) {
    message.type = type;
    message.value = value;
    OK(msgsnd(queue, &message, sizeof value, IPC_NOWAIT));
}

static int take(long type) { return msgrcv(queue, &message, sizeof(int), type, IPC_NOWAIT) < 0 ? -1 : message.value; }

int main(void) {
    queue = OK(msgget(shared_key(), IPC_CREAT | IPC_EXCL | 0600));
    struct msqid_ds status;
    OK(msgctl(queue, IPC_STAT, &status));
    status.msg_qbytes = 100;
    OK(msgctl(queue, IPC_SET, &status));
    post(2, 20);
    post(2, 21);
    while (post(1, stage), next_stage())
        CHECK(take(1) == stage - 1 && take(1) == -1);
    CHECK(take(0) == 20 && take(0) == 21 && take(0) == stage && take(0) == -1);
    CHECK(msgctl(queue, IPC_STAT, &status) == 0 && status.msg_qbytes == 100);
    OK(msgctl(queue, IPC_RMID, NULL));
    return passed();
}
