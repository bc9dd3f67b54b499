/* Questions to the CUDA driver. It is loaded by name, so the build needs no CUDA. */
#include <dlfcn.h>
#include <fenv.h>
#include <pthread.h>

#include "private.h"

enum { ATTRIBUTE_MEMORY_TYPE = 2, ATTRIBUTE_DEVICE_ORDINAL = 9, MEMORY_TYPE_DEVICE = 2 };
enum { DEVICE_SINGLE_TO_DOUBLE_RATIO = 87 };

static int (*get_attributes)(unsigned count, int *attributes, void **values, unsigned long long pointer);
static int (*get_device)(int *device);
static int (*start_driver)(unsigned flags);
static int (*get_count)(int *count);
static int (*get_ordinal)(int *device, int ordinal);
static int (*get_uuid)(char *uuid, int device);
static int (*get_device_attribute)(int *value, int attribute, int device);
static pthread_once_t once = PTHREAD_ONCE_INIT;

static void load_driver(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
    if (driver) {
        *(void **)&get_attributes = dlsym(driver, "cuPointerGetAttributes");
        *(void **)&get_device = dlsym(driver, "cuCtxGetDevice");
        *(void **)&start_driver = dlsym(driver, "cuInit");
        *(void **)&get_count = dlsym(driver, "cuDeviceGetCount");
        *(void **)&get_ordinal = dlsym(driver, "cuDeviceGet");
        *(void **)&get_uuid = dlsym(driver, "cuDeviceGetUuid");
        *(void **)&get_device_attribute = dlsym(driver, "cuDeviceGetAttribute");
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

int distgemm_private_is_cuda_started(void) {
    int count;
    pthread_once(&once, load_driver);
    return get_count && !get_count(&count);
}

visible_gpus distgemm_private_visible_gpus(void) {
    visible_gpus gpus = {0};
    int first;
    pthread_once(&once, load_driver);
    if (!start_driver || !get_uuid) return gpus;
    fenv_t hosts; /* it may trap floating-point exceptions */
    feholdexcept(&hosts);
    int has_failed = start_driver(0) || get_count(&gpus.count) || get_ordinal(&first, 0) ||
                     get_uuid(gpus.first_uuid, first) ||
                     get_device_attribute(&gpus.float64_slowdown, DEVICE_SINGLE_TO_DOUBLE_RATIO, first);
    fesetenv(&hosts);
    return has_failed ? (visible_gpus){0} : gpus;
}
