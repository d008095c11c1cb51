/* Listeners that are open, closed, and removed with their directory have given their names to connections. */
#include "stages.h"
#include <sys/un.h>

static struct sockaddr_un address_of(const char *name) {
    struct sockaddr_un address = {AF_UNIX};
    strcpy(address.sun_path, name);
    if (*name == '@')
        *address.sun_path = 0;
    return address;
}

static int bound(const char *name) {
    int fd = OK(socket(AF_UNIX, SOCK_STREAM, 0));
    struct sockaddr_un address = address_of(name);
    if (*name)
        OK(bind(fd, &address, sizeof address));
    return fd;
}

static bool names_are(int fd, const char *own, const char *peers) {
    struct sockaddr_un found[2] = {0}, wanted[2] = {address_of(own), address_of(peers)};
    OK(getsockname(fd, &found[0], &(socklen_t){sizeof *found}));
    OK(getpeername(fd, &found[1], &(socklen_t){sizeof *found}));
    return !memcmp(found, wanted, sizeof found);
}

int main(void) {
    char *folder = strdup(format("%s/gone", getenv("TMPDIR")));
    struct {
        const char *server_name, *client_name;
        int listener, server, client;
    } cases[] = {
        {"open", "caller"},
        {strdup(format("@%s", shared_name())), strdup(format("@caller%s", shared_name()))},
        {"closed", ""},
        {"removed", ""},
        {strdup(format("%s/listener", folder)), ""},
    };
    OK(mkdir(folder, 0700));
    for (int i = 0; i < COUNT(cases); i++) {
        struct sockaddr_un address = address_of(cases[i].server_name);
        OK(listen(cases[i].listener = bound(cases[i].server_name), 1));
        OK(connect(cases[i].client = bound(cases[i].client_name), &address, sizeof address));
        cases[i].server = OK(accept(cases[i].listener, NULL, NULL));
        if (i >= 2)
            close(cases[i].listener);
        if (i >= 3)
            OK(unlink(cases[i].server_name));
    }
    OK(rmdir(folder));
    struct sockaddr_un address = address_of("open");
    int widow = bound("");
    OK(connect(widow, &address, sizeof address));
    close(OK(accept(cases[0].listener, NULL, NULL)));
    while (next_stage()) {
        for (int i = 0; i < COUNT(cases); i++) {
            CHECK(names_are(cases[i].server, cases[i].server_name, cases[i].client_name));
            CHECK(names_are(cases[i].client, cases[i].client_name, cases[i].server_name));
            put(cases[i].client, "hello");
            CHECK(reads_exactly(cases[i].server, "hello"));
        }
        CHECK(names_are(widow, "", "open") && reads_exactly(widow, ""));
        CHECK(exists("open") && exists("closed") && !exists("removed") && !exists(folder));
    }
    return passed();
}
