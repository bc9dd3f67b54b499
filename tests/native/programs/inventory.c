/* Answers the questions that the ScaLAPACK drop-in puts to the CUDA driver before it routes a product. The process
 * sees the GPU that the variable GPU names, or none. With ON_GPU set, CUDA has been started and all memory is there. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NOT_STARTED = 3, NO_DEVICE = 100 };

int cuInit(unsigned flags) {
    fputs("the driver has started\n", stderr);
    return flags || !getenv("GPU") ? NO_DEVICE : 0;
}

int cuDeviceGetCount(int *count) {
    *count = 1;
    return getenv("GPU") || getenv("ON_GPU") ? 0 : NOT_STARTED;
}

int cuDeviceGet(int *device, int ordinal) { return *device = ordinal; }

int cuDeviceGetUuid(char *uuid, int device) {
    strncpy(uuid, getenv("GPU"), 15);
    return device;
}

int cuDeviceGetAttribute(int *float64_slowdown, int attribute, int device) {
    *float64_slowdown = 2;
    return attribute != 87 || device;
}

int cuPointerGetAttributes(unsigned count, const int *attributes, void **values, unsigned long long pointer) {
    for (unsigned i = 0; i < count; i++) *(int *)values[i] = attributes[i] == 2 ? 2 : 0;
    return !pointer || !getenv("ON_GPU");
}
