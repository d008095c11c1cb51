/* Has each stage's work done by code that was not there at the checkpoint: by ./tool if there is a file `start`, and
 * otherwise by ./tool.so, which is unloaded again unless there is a file `stay`. With a file `again`, the library is
 * loaded by a new run of this program, which is not the first since the checkpoint. */
#include "stages.h"
#include <dlfcn.h>

static void load_and_work(void) {
    void *library = dlopen("./tool.so", RTLD_NOW);
    CHECK(library);
    ((void (*)(int))dlsym(library, "work"))(stage);
    CHECK(exists("stay") || dlclose(library) == 0);
}

int main(int argc, char **argv) {
    if (argc > 1) {
        if ((stage = atoi(argv[1])))
            load_and_work();
        return 0;
    }
    while (next_stage()) {
        if (exists("start"))
            CHECK(system(format("./tool %d", stage)) == 0);
        else if (exists("again"))
            CHECK(system(format("./job 0 && ./job %d", stage)) == 0);
        else
            load_and_work();
    }
    return passed();
}
