/* Sockets that share a port have different groups, filters and unread datagrams. Nothing leaves the loopback device. */
#include "stages.h"
#include <arpa/inet.h>
#include <net/if.h>

static in_port_t port;

static struct sockaddr_in four(const char *address) {
    return (struct sockaddr_in){AF_INET, port, {inet_addr(address)}};
}

static void set(int fd, int level, int name, int value) { OK(setsockopt(fd, level, name, &value, sizeof value)); }

static int member(const char *bound_to, const char *group, const char *only_source) {
    int fd = OK(socket(AF_INET, SOCK_DGRAM, 0));
    struct sockaddr_in address = four(bound_to);
    set(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    set(fd, IPPROTO_IP, IP_MULTICAST_ALL, 0);
    OK(bind(fd, &address, sizeof address));
    OK(getsockname(fd, &address, &(socklen_t){sizeof address}));
    port = address.sin_port;
    struct ip_mreq_source request = {{inet_addr(group)}, {inet_addr("127.0.0.1")}, {inet_addr(only_source ?: "0")}};
    OK(only_source ? setsockopt(fd, IPPROTO_IP, IP_ADD_SOURCE_MEMBERSHIP, &request, sizeof request)
                   : setsockopt(fd, IPPROTO_IP, IP_ADD_MEMBERSHIP, &request, sizeof(struct ip_mreq)));
    return fd;
}

static void announce(int sender, const char *group, const char *text) {
    struct sockaddr_in to = four(group);
    OK(sendto(sender, text, strlen(text), 0, &to, sizeof to));
}

int main(void) {
    int any = member("0.0.0.0", "239.1.1.1", NULL), choosy = member("0.0.0.0", "239.1.1.2", "127.0.0.1");
    int picky = member("0.0.0.0", "239.1.1.1", "127.0.0.9");
    int twins[] = {member("239.1.1.3", "239.1.1.3", NULL), member("239.1.1.3", "239.1.1.3", NULL)};
    int sender = OK(socket(AF_INET, SOCK_DGRAM, 0)), six = OK(socket(AF_INET6, SOCK_DGRAM, 0));
    set(sender, IPPROTO_IP, IP_MULTICAST_IF, inet_addr("127.0.0.1"));
    set(sender, IPPROTO_IP, IP_MULTICAST_TTL, 0);
    struct ipv6_mreq request = {.ipv6mr_interface = if_nametoindex("lo")};
    CHECK(inet_pton(AF_INET6, "ff11::1234", &request.ipv6mr_multiaddr) == 1);
    OK(setsockopt(six, IPPROTO_IPV6, IPV6_JOIN_GROUP, &request, sizeof request));
    for (;;) {
        announce(sender, "239.1.1.1", format("one %d", stage));
        announce(sender, "239.1.1.2", format("two %d", stage));
        announce(sender, "239.1.1.3", format("three %d", stage));
        UNTIL(readable(any) && readable(choosy) && readable(twins[0]) && readable(twins[1]));
        if (!next_stage())
            return passed();
        CHECK(readable(any) && reads_exactly(any, format("one %d", stage - 1)) && !readable(any));
        CHECK(readable(choosy) && reads_exactly(choosy, format("two %d", stage - 1)) && !readable(choosy));
        for (int i = 0; i < COUNT(twins); i++)
            CHECK(readable(twins[i]) && reads_exactly(twins[i], format("three %d", stage - 1)) && !readable(twins[i]));
        CHECK(!readable(picky));
        FAILS(setsockopt(six, IPPROTO_IPV6, IPV6_JOIN_GROUP, &request, sizeof request), EADDRINUSE);
    }
}
