/* Two descriptors of one file move independently. */
#include "stages.h"

int main(void) {
    write_file("input", "0123456789");
    int first = OK(open("input", O_RDONLY | O_CLOEXEC)), second = OK(open("input", O_RDONLY | O_NONBLOCK | O_NOATIME));
    int far = OK(open("output", O_WRONLY | O_CREAT | O_EXCL | O_DSYNC, 0600));
    int flags[] = {fcntl(first, F_GETFL), fcntl(second, F_GETFL), fcntl(far, F_GETFL)};
    OK(lseek(second, 3, SEEK_SET));
    OK(lseek(far, 1L << 33, SEEK_SET));
    while (next_stage()) {
        CHECK(yields(first, format("%d", stage - 1)) && yields(second, format("%d", stage + 2)));
        CHECK(offset_of(far) == 1L << 33 && stat_of(far).st_size == 0);
        CHECK(fcntl(first, F_GETFL) == flags[0] && fcntl(second, F_GETFL) == flags[1]);
        CHECK(fcntl(far, F_GETFL) == flags[2]);
        CHECK(fcntl(first, F_GETFD) == FD_CLOEXEC && fcntl(second, F_GETFD) == 0);
    }
    return passed();
}
