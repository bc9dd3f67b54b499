/* Stands in for the few calls of the NVIDIA driver that list GPUs, so that their choice is tested under real launchers.
   It has four, and obeys CUDA_VISIBLE_DEVICES. A UUID is the text "host/number". Nothing can be computed on them.
   They are Hopper cards, or Volta cards if LISTED_VOLTA is set. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int cards[4], count = -1;

int cuInit(unsigned flags) {
    if (count < 0) {
        const char *list = getenv("CUDA_VISIBLE_DEVICES");
        count = sscanf(list ? list : "0,1,2,3", "%d,%d,%d,%d", cards, cards + 1, cards + 2, cards + 3);
        count = count < 0 ? 0 : count;
    }
    return count ? 0 : 100;
}

int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuDeviceGetCount(int *found) { return *found = count, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = cards[ordinal], 0; }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "Listed GPU"), 0; }
int cuDeviceGetPCIBusId(char *bus, int size, int device) { return snprintf(bus, size, "0000:A%d:00.0", device), 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    return *value = attribute != 75 ? 0 : getenv("LISTED_VOLTA") ? 7 : 9, 0;
}

int cuDeviceGetUuid_v2(char *uuid, int device) {
    char host[256];
    gethostname(host, sizeof host);
    memset(uuid, 0, 16);
    return snprintf(uuid, 16, "%.12s/%d", host, device), 0;
}
