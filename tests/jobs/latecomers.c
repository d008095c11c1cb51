/* Has each stage's work done by code that was not there at the checkpoint: by ./tool if there is a file `start`, and
 * otherwise by ./tool.so, which is unloaded again unless there is a file `stay`. */
#include "stages.h"
#include <dlfcn.h>

int main(void) {
    while (next_stage()) {
        if (exists("start")) {
            CHECK(system(format("./tool %d", stage)) == 0);
            continue;
        }
        void *library = dlopen("./tool.so", RTLD_NOW);
        CHECK(library);
        ((void (*)(int))dlsym(library, "work"))(stage);
        CHECK(exists("stay") || dlclose(library) == 0);
    }
    return passed();
}
