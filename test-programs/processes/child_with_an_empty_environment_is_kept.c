/* Nothing can be preloaded through this child's environment, and the child finds nothing added to it. */
#include "stages.h"

int main(int argc, char **argv) {
    if (take_over(argv)) {
        while (next_stage())
            CHECK(!environ[0]);
        return passed();
    }
    return exit_status(IN_CHILD(clearenv(); exec_again()));
}
