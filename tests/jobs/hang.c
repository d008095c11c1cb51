/* Preloaded into ckpt's own programs: whatever changes a file under ./NAME waits while ./NAME.hung exists, as on a file
 * system that is frozen. If ./NAME.slow exists, only writes of a megabyte or more do. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static void await(const char *path, const char *ending) {
    char home[4096], flag[4200];
    size_t length = strlen(getcwd(home, sizeof home) ?: "?");
    if (strncmp(program_invocation_short_name, "ckpt", 4) || strncmp(path, home, length) || path[length] != '/')
        return;
    sprintf(flag, "%.*s.%s", (int)(length + 1 + strcspn(path + length + 1, "/")), path, ending);
    while (access(flag, F_OK) == 0)
        usleep(10000);
}

static void await_fd(int fd, const char *ending) {
    char link[32], path[4096] = "";
    sprintf(link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof path - 1) > 0)
        await(path, ending);
}

int mkdir(const char *path, mode_t mode) { return await(path, "hung"), REAL(mkdir)(path, mode); }
int rename(const char *from, const char *to) { return await(to, "hung"), REAL(rename)(from, to); }
int unlink(const char *path) { return await(path, "hung"), REAL(unlink)(path); }
int fsync(int fd) { return await_fd(fd, "hung"), REAL(fsync)(fd); }
int fdatasync(int fd) { return await_fd(fd, "hung"), REAL(fdatasync)(fd); }
int futimens(int fd, const struct timespec times[2]) { return await_fd(fd, "hung"), REAL(futimens)(fd, times); }

ssize_t pwrite64(int fd, const void *data, size_t length, off64_t offset) {
    await_fd(fd, "hung");
    if (length >= 1 << 20)
        await_fd(fd, "slow");
    return REAL(pwrite64)(fd, data, length, offset);
}
