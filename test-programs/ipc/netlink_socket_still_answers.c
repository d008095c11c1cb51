/* The socket is opened once and asks the kernel for its network interfaces at each stage. */
#include "stages.h"
#include <linux/rtnetlink.h>

int main(void) {
    int kernel = OK(socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE));
    OK(bind(kernel, (struct sockaddr *)&(struct sockaddr_nl){AF_NETLINK}, sizeof(struct sockaddr_nl)));
    while (next_stage()) {
        struct {
            struct nlmsghdr header;
            struct ifinfomsg loopback;
        } request = {{sizeof request, RTM_GETLINK, NLM_F_REQUEST, stage}, {.ifi_index = 1}};
        struct nlmsghdr reply[512];
        OK(send(kernel, &request, sizeof request, 0));
        OK(recv(kernel, reply, sizeof reply, 0));
        CHECK(reply->nlmsg_type == RTM_NEWLINK && reply->nlmsg_seq == (unsigned)stage);
    }
    return passed();
}
