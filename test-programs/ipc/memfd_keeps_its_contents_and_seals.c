/* One is sealed against everything. The other is mapped twice, as ring buffers and code generators do. */
#include "stages.h"

int main(void) {
    int seals = F_SEAL_SEAL | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE;
    int sealed = OK(memfd_create("sealed", MFD_ALLOW_SEALING)), open = OK(memfd_create("open", MFD_ALLOW_SEALING));
    put(sealed, "constant");
    OK(lseek(sealed, 3, SEEK_SET));
    OK(fcntl(sealed, F_ADD_SEALS, seals));
    OK(ftruncate(open, MIB));
    char *writer = map(MIB, READ_WRITE, MAP_SHARED, open), *reader = map(MIB, PROT_READ, MAP_SHARED, open);
    /* This seal spares the writable mapping that already exists. */
    OK(fcntl(open, F_ADD_SEALS, F_SEAL_FUTURE_WRITE));
    while (fill(writer, MIB, stage), next_stage()) {
        CHECK(holds(reader, MIB, stage - 1) && fcntl(open, F_GET_SEALS) == F_SEAL_FUTURE_WRITE);
        CHECK(fcntl(sealed, F_GET_SEALS) == seals);
    }
    CHECK(reads_exactly(sealed, "stant"));
    return passed();
}
