/* Preloaded into ckpt-run: kills it before its CUT_AT'th change under ./ck and ./local, and records in ./synced what it
 * has made durable until then. For each inode that is a file with its contents, or for a directory a list of lines
 * "INODE TYPE NAME". */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static char home[4096];
static long left = -1;

__attribute__((constructor)) static void begin(void) {
    if (getenv("CUT_AT") && getcwd(home, sizeof home))
        left = atol(getenv("CUT_AT"));
    unsetenv("CUT_AT");
    unsetenv("LD_PRELOAD");
}

static int is_stored(const char *path) {
    size_t length = strlen(home);
    if (left < 0 || strncmp(path, home, length))
        return 0;
    return !strncmp(path + length, "/ck", 3) || !strncmp(path + length, "/local", 6);
}

static const char *name_of(int fd, char link[32], char path[4096]) {
    sprintf(link, "/proc/self/fd/%d", fd);
    ssize_t length = readlink(link, path, 4095);
    path[length < 0 ? 0 : length] = 0;
    return path;
}

static int step(const char *path) {
    if (!is_stored(path))
        return 0;
    pthread_mutex_lock(&turn);
    if (left-- == 0)
        kill(getpid(), SIGKILL);
    return 1;
}

#define STEP(path, call)                                                                                               \
    int counts = step(path);                                                                                           \
    long result = call, error = errno;                                                                                 \
    if (counts)                                                                                                        \
        pthread_mutex_unlock(&turn);                                                                                   \
    return errno = error, result

/* An inode that is held open is never given to another file. */
static void pin(int directory, const char *path) { openat(directory, path, O_PATH | O_NOFOLLOW | O_CLOEXEC); }

static int record(const char *link) {
    char target[4200];
    struct stat about;
    int source = open(link, O_RDONLY | O_CLOEXEC);
    fstat(source, &about);
    sprintf(target, "%s/synced/%lu", home, about.st_ino);
    int copy = open(target, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (S_ISDIR(about.st_mode)) {
        DIR *directory = fdopendir(source);
        for (struct dirent *entry; (entry = readdir(directory));)
            if (strcmp(entry->d_name, ".") && strcmp(entry->d_name, ".."))
                dprintf(copy, "%lu %c %s\n", entry->d_ino, entry->d_type == DT_DIR ? 'd' : 'f', entry->d_name);
        closedir(directory);
    } else {
        while (sendfile(copy, source, NULL, 1 << 30) > 0) {}
        close(source);
    }
    return close(copy);
}

int fsync(int fd) {
    char link[32], path[4096];
    STEP(name_of(fd, link, path), counts ? record(link) : REAL(fsync)(fd));
}

int fdatasync(int fd) { return fsync(fd); }

ssize_t pwrite64(int fd, const void *data, size_t length, off64_t offset) {
    char link[32], path[4096];
    STEP(name_of(fd, link, path), REAL(pwrite64)(fd, data, length, offset));
}

int rename(const char *from, const char *to) { STEP(to, (counts ? pin(AT_FDCWD, to) : (void)0, REAL(rename)(from, to))); }

int mkdir(const char *path, mode_t mode) { STEP(path, REAL(mkdir)(path, mode)); }

int unlink(const char *path) { STEP(path, (counts ? pin(AT_FDCWD, path) : (void)0, REAL(unlink)(path))); }

int rmdir(const char *path) { STEP(path, (counts ? pin(AT_FDCWD, path) : (void)0, REAL(rmdir)(path))); }

int unlinkat(int directory, const char *name, int flags) {
    char link[32], path[4096];
    STEP(directory == AT_FDCWD ? name : name_of(directory, link, path),
         (counts ? pin(directory, name) : (void)0, REAL(unlinkat)(directory, name, flags)));
}
