/* Questions to the CUDA driver. It is loaded by name and never initialised here, so the build needs no CUDA. */
#include <dlfcn.h>
#include <pthread.h>

#include "private.h"

enum { ATTRIBUTE_MEMORY_TYPE = 2, ATTRIBUTE_DEVICE_ORDINAL = 9, MEMORY_TYPE_DEVICE = 2 };

static int (*get_attributes)(unsigned count, int *attributes, void **values, unsigned long long pointer);
static int (*get_device)(int *device);
static pthread_once_t once = PTHREAD_ONCE_INIT;

static void load_driver(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
    if (driver) {
        *(void **)&get_attributes = dlsym(driver, "cuPointerGetAttributes");
        *(void **)&get_device = dlsym(driver, "cuCtxGetDevice");
    }
}

int distgemm_private_device_of(const void *pointer) {
    int attributes[] = {ATTRIBUTE_MEMORY_TYPE, ATTRIBUTE_DEVICE_ORDINAL}, type = 0, device = -1;
    void *values[] = {&type, &device};
    pthread_once(&once, load_driver);
    /* The question fails where the driver was never initialised, and then there is no device memory. */
    if (!pointer || !get_attributes || get_attributes(2, attributes, values, ADDRESS(pointer))) return -1;
    return type == MEMORY_TYPE_DEVICE ? device : -1;
}

int distgemm_private_current_device(void) {
    int device;
    pthread_once(&once, load_driver);
    return get_device && !get_device(&device) ? device : -1;
}
