/* Runtimes find their own executable, arguments and stack bounds through /proc. */
#include "stages.h"

int main(int argc, char **argv) {
    const char *files[] = {"/proc/self/cmdline", "/proc/self/environ", "/proc/self/auxv", "/proc/self/comm"};
    char wanted[COUNT(files)][PAGE], *executable = realpath(argv[0], NULL), *stack;
    pthread_attr_t attributes;
    size_t size;
    argv[0][0] = '#';
    for (int i = 0; i < COUNT(files); i++)
        memcpy(wanted[i], read_file(files[i]), PAGE);
    while (next_stage()) {
        char *link = realpath("/proc/self/exe", NULL);
        CHECK(link && !strcmp(link, executable));
        for (int i = 0; i < COUNT(files); i++)
            CHECK(!memcmp(wanted[i], read_file(files[i]), PAGE));
        CHECK(pthread_getattr_np(pthread_self(), &attributes) == 0);
        CHECK(pthread_attr_getstack(&attributes, (void **)&stack, &size) == 0);
        CHECK((char *)&size > stack && (char *)&size < stack + size);
    }
    return passed();
}
