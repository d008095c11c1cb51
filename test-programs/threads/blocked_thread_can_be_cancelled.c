/* Cancellation travels by one of glibc's own signals, and unwinds through the interrupted call. */
#include "stages.h"

static atomic_bool cleaned;

static void clean(void *unused) { cleaned = true; }

static void *wait_for_ever(void *unused) {
    pthread_cleanup_push(clean, NULL);
    pause();
    pthread_cleanup_pop(false);
    return NULL;
}

int main(void) {
    pthread_t thread = spawn(wait_for_ever, 0);
    let_threads_block();
    all_stages();
    CHECK(pthread_cancel(thread) == 0 && join(thread) == PTHREAD_CANCELED && cleaned);
    /* This one has glibc signal every thread with its other signal. */
    thread = spawn(wait_for_ever, 0);
    OK(setgid(getgid()));
    return passed();
}
