/* Stands before the three algorithms through which ScaLAPACK's own P?GEMM multiplies. */
#include <stdio.h>
#include <unistd.h>

static void trip(void) {
    fputs("ScaLAPACK has multiplied\n", stderr);
    _exit(77);
}

void PB_CpgemmAB(void) { trip(); }
void PB_CpgemmAC(void) { trip(); }
void PB_CpgemmBC(void) { trip(); }
