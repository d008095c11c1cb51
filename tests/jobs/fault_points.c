/* Preloaded into ckpt's programs. FAULT="CALL COUNT KIND" names a fault point: once ./armed exists, the COUNT'th call of
 * that function fails (error), writes only a part (short), or kills its process (kill). Then ./struck is made. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static char call[32], kind[8], home[4000];
/* Forks count together. */
static atomic_long *left;

__attribute__((constructor)) static void begin(void) {
    long count;
    if (getenv("FAULT") && sscanf(getenv("FAULT"), "%31s %ld %7s", call, &count, kind) == 3 && getcwd(home, sizeof home)) {
        left = (void *)syscall(SYS_mmap, NULL, sizeof *left, 3, 0x21, -1, 0);
        *left = count;
    }
    unsetenv("FAULT");
    unsetenv("LD_PRELOAD");
}

static int strikes(const char *name) {
    char path[4096];
    if (!left || strcmp(name, call))
        return 0;
    sprintf(path, "%s/armed", home);
    if (access(path, F_OK) || --*left)
        return 0;
    sprintf(path, "%s/struck", home);
    syscall(SYS_close, syscall(SYS_creat, path, 0600));
    if (*kind == 'k')
        raise(SIGKILL);
    return 1;
}

/* Each takes at most six integers, and a write has its length third. */
#define POINT(name, failure, error)                                                                                    \
    long point_##name(long, long, long, long, long, long) __asm__(#name);                                              \
    long point_##name(long a, long b, long c, long d, long e, long f) {                                                \
        static long (*real)(long, ...);                                                                                \
        if (!real)                                                                                                     \
            real = dlsym(RTLD_NEXT, #name);                                                                            \
        if (!strikes(#name))                                                                                           \
            return real(a, b, c, d, e, f);                                                                             \
        return *kind == 's' ? real(a, b, (c + 1) / 2, d, e, f) : (errno = error, failure);                             \
    }

POINT(open64, -1, EMFILE)
POINT(read, -1, EIO)
POINT(pread64, -1, EIO)
POINT(write, -1, ENOSPC)
POINT(pwrite64, -1, ENOSPC)
POINT(fsync, -1, EIO)
POINT(fdatasync, -1, EIO)
POINT(ftruncate64, -1, EIO)
POINT(rename, -1, EIO)
POINT(mkdir, -1, EDQUOT)
POINT(unlink, -1, EIO)
POINT(mmap, -1, ENOMEM)
POINT(fork, -1, EAGAIN)
POINT(pthread_create, EAGAIN, EAGAIN)
POINT(sendmsg, -1, ENOBUFS)
POINT(recvmsg, -1, ENOMEM)
POINT(process_vm_readv, -1, EPERM)
