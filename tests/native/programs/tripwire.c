/* Stands before the algorithms through which ScaLAPACK's own P?GEMM, P?SYRK and P?HERK multiply. */
#include <stdio.h>
#include <unistd.h>

static void trip(void) {
    fputs("ScaLAPACK has multiplied\n", stderr);
    _exit(77);
}

void PB_CpgemmAB(void) { trip(); }
void PB_CpgemmAC(void) { trip(); }
void PB_CpgemmBC(void) { trip(); }
void PB_CpsyrkA(void) { trip(); }
void PB_CpsyrkAC(void) { trip(); }
