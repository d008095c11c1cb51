/* mremap refuses a range that spans two mappings, so a restore must not leave one in pieces. */
#include "stages.h"

int main(void) {
    size_t size = 9 * MIB;
    char *mapped = map(size, READ_WRITE, MAP_PRIVATE, -1), *allocated = malloc(size);
    fill(mapped, 5 * MIB, 1);
    fill(mapped + 8 * MIB, PAGE, 2);
    fill(allocated, 5 * MIB, 3);
    for (; next_stage(); size += MIB) {
        CHECK((mapped = mremap(mapped, size, size + MIB, MREMAP_MAYMOVE)) != MAP_FAILED);
        CHECK((allocated = realloc(allocated, size + MIB)));
        CHECK(holds(mapped, 5 * MIB, 1) && holds(mapped + 8 * MIB, PAGE, 2) && all_zero(mapped + size, MIB));
        CHECK(holds(allocated, 5 * MIB, 3));
    }
    return passed();
}
