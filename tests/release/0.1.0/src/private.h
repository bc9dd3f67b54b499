/* What the three libraries share. They are built together, so none of it is public. */
#ifndef DISTGEMM_PRIVATE_H
#define DISTGEMM_PRIVATE_H

#include <stdio.h>
#include <unistd.h>

#include "distgemm.h"

/* Calls a function of distgemm.capi.entry, from any thread, and starts Python if need be.
 * `format` is that of Py_BuildValue, and must describe a tuple. */
distgemm_status distgemm_private_call(const char *function, const char *format, ...);

/* The GPU whose memory this is, or -1 for the host's. */
int distgemm_private_device_of(const void *pointer);

/* The GPU of this thread's CUDA context, or -1 if it has none. */
int distgemm_private_current_device(void);

/* The last words of a drop-in, whose original has no status: to return would leave a wrong result behind. */
static inline void announce_end(const char *routine, const char *message) {
    fprintf(stderr, "distgemm: %s: %s\n", routine, message);
    fflush(NULL);
    usleep(200000); /* after MPI_Abort a launcher may drop what it has not yet passed on */
}

#define ADDRESS(pointer) ((unsigned long long)(uintptr_t)(pointer))            /* format K */
#define OPERAND(pointer) ADDRESS(pointer), distgemm_private_device_of(pointer) /* format Ki */

#endif
