/* Hundreds of descriptors with gaps between them share two open files. Standard input is closed, and stays free. */
#include "stages.h"

int main(void) {
    write_file("input", "0123456789");
    int originals[] = {OK(open("input", O_RDONLY)), OK(open("input", O_RDONLY))};
    for (int fd = 10; fd < 1000; fd += 3)
        OK(dup3(originals[fd % 2], fd, fd % 5 ? 0 : O_CLOEXEC));
    close(0);
    while (next_stage()) {
        CHECK(yields(originals[0], format("%d", stage - 1)));
        for (int fd = 10; fd < 1000; fd += 3) {
            CHECK(offset_of(fd) == (fd % 2 ? 0 : stage) && fcntl(fd, F_GETFD) == (fd % 5 ? 0 : FD_CLOEXEC));
            FAILS(fcntl(fd + 1, F_GETFD), EBADF);
        }
        FAILS(fcntl(0, F_GETFD), EBADF);
    }
    return passed();
}
