/* QUDA's blasGEMMQuda, and the functions of distgemm_quda.h. */
#include <stdlib.h>

#include "distgemm_quda.h"
#include "private.h"

distgemm_status distgemm_quda_setup(int comm, size_t struct_size, int stride_unit) {
    return distgemm_private_call("quda_setup", "(iKii)", comm, (unsigned long long)struct_size, stride_unit,
                                 distgemm_private_current_device());
}

distgemm_status distgemm_quda_gemm(const void *a, const void *b, void *c, int use_native, const void *param) {
    return distgemm_private_call("quda_gemm", "((KiKiKi)iKi)", OPERAND(a), OPERAND(b), OPERAND(c), use_native,
                                 ADDRESS(param), distgemm_private_current_device());
}

void blasGEMMQuda(void *a, void *b, void *c, int use_native, void *param) {
    /* It is a bool in some versions of QUDA, and then only its lowest byte counts. */
    if (distgemm_quda_gemm(a, b, c, use_native & 0xff, param) == DISTGEMM_SUCCESS) return;
    announce_end(__func__, distgemm_last_error());
    distgemm_private_call("end_job", "()");
    exit(EXIT_FAILURE);
}
