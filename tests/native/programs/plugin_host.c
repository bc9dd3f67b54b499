/* Loads a program as a plug-in, so that neither MPI's symbols nor Python's are global. */
#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv) {
    void *plugin = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
    if (!plugin) return puts(dlerror()), 70;
    int status = ((int (*)(int, char **))dlsym(plugin, "main"))(argc, argv);
    dlclose(plugin);
    return status;
}
