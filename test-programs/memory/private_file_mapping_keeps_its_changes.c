/* A changed page hides the file, even if it is all zeros, until MADV_DONTNEED uncovers the file again. */
#include "stages.h"

enum { CLEAN, DIRTY, ZEROED, UNTOUCHED, PAGES };

int main(void) {
    close(noise_file("data", PAGES * PAGE, 1));
    char *original = map_noise(PAGES * PAGE, 1);
    int fd = OK(open("data", O_RDONLY));
    char *pages = map(PAGES * PAGE, READ_WRITE, MAP_PRIVATE, fd);
    char *tail = mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, fd, UNTOUCHED * PAGE);
    close(fd);
    fill(pages + DIRTY * PAGE, PAGE, 2);
    memset(pages + ZEROED * PAGE, 0, PAGE);
    do {
        CHECK(holds(pages + CLEAN * PAGE, PAGE, 1));
        CHECK(holds(pages + DIRTY * PAGE, PAGE, 2));
        CHECK(all_zero(pages + ZEROED * PAGE, PAGE));
    } while (next_stage());

    CHECK(!memcmp(tail, original + UNTOUCHED * PAGE, PAGE));
    OK(madvise(pages, PAGES * PAGE, MADV_DONTNEED));
    CHECK(holds(pages, PAGES * PAGE, 1));
    return passed();
}
