/* The calls that a program may make to ckpt, for C89 and later, and C++. Without ckpt-run they do nothing.
 *
 * There is nothing to link, except -ldl before glibc 2.34. Statically linked programs cannot use the calls.
 *
 * SPDX-License-Identifier: Apache-2.0
 */

#ifndef CKPT_H
#define CKPT_H

#include <dlfcn.h>
#include <stddef.h>
#include <string.h>

#define CKPT_INLINE_ static __inline__ __attribute__((__unused__))

#if defined __cplusplus && __cplusplus >= 201103L
#define CKPT_NULL_ nullptr
#else
#define CKPT_NULL_ NULL
#endif

/* What ckpt_checkpoint gives. */
enum { CKPT_FAILED = -1, CKPT_CONTINUING = 0, CKPT_RESTARTED = 1 };

/* The events of ckpt_on. */
enum { CKPT_ON_CHECKPOINT = 0, CKPT_ON_CONTINUE = 1, CKPT_ON_RESTART = 2 };

/* Sets the function pointer at `call`, if the agent is there. Weak symbols would not do: in an executable that is not
 * position-independent, the linker settles them as absent. */
CKPT_INLINE_ int ckpt_find_(const char *name, void **cache, void *call)
{
    void *found = __atomic_load_n(cache, __ATOMIC_RELAXED);
    if (!found) {
        /* Null is RTLD_DEFAULT, which has that name only with _GNU_SOURCE. */
        found = dlsym(CKPT_NULL_, name);
        if (!found) {
            /* The program must not take the error for its own. The cache's own address stands for absence. */
            dlerror();
            found = cache;
        }
        __atomic_store_n(cache, found, __ATOMIC_RELAXED);
    }
    memcpy(call, &found, sizeof found);
    return found != cache;
}

/* Checkpoints here; under MPI every rank calls it. Not for use inside a hold or a hook.
 * Gives CKPT_CONTINUING, CKPT_RESTARTED, or CKPT_FAILED, which it also does without ckpt-run. */
CKPT_INLINE_ int ckpt_checkpoint(void)
{
    static void *cache;
    int (*call)(void);
    return ckpt_find_("ckpt_checkpoint", &cache, &call) ? call() : -1;
}

/* No checkpoint is taken until the matching ckpt_release. Holds nest. After two minutes a waiting checkpoint fails. */
CKPT_INLINE_ void ckpt_hold(void)
{
    static void *cache;
    void (*call)(void);
    if (ckpt_find_("ckpt_hold", &cache, &call))
        call();
}

CKPT_INLINE_ void ckpt_release(void)
{
    static void *cache;
    void (*call)(void);
    if (ckpt_find_("ckpt_release", &cache, &call))
        call();
}

/* The range's whole pages are not saved, and read as zeros after a restart. Gives 0, or -1 beyond 256 ranges.
 * A length of 0 takes back the range with that start: do so before freeing it. */
CKPT_INLINE_ int ckpt_exclude(void *start, size_t length)
{
    static void *cache;
    int (*call)(void *, size_t);
    return ckpt_find_("ckpt_exclude", &cache, &call) ? call(start, length) : 0;
}

/* Runs hook(arg) at each such event, on a thread of ckpt's. Gives 0, or -1 for an unknown event or beyond 64 hooks. */
CKPT_INLINE_ int ckpt_on(int event, void (*hook)(void *), void *arg)
{
    static void *cache;
    int (*call)(int, void (*)(void *), void *);
    return ckpt_find_("ckpt_on", &cache, &call) ? call(event, hook, arg) : 0;
}

#undef CKPT_INLINE_
#undef CKPT_NULL_

#endif
