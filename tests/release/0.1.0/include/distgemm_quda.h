/* What libdistgemm_quda.so offers beside blasGEMMQuda, which quda.h declares. The two headers go together. */
#ifndef DISTGEMM_QUDA_H
#define DISTGEMM_QUDA_H

#include "distgemm.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { DISTGEMM_STRIDE_MATRICES = 1, DISTGEMM_STRIDE_ELEMENTS = 2 };

/* Collective over `comm`, and over the communicator of an earlier set-up. It holds for later calls from all threads.
 *
 * comm         MPI_Comm_c2f() of the ranks that will make each call together, with equal arrays, and share its work;
 *              DISTGEMM_NO_COMM keeps calls local
 * struct_size  sizeof(QudaBLASParam), for structs that leave theirs unset; 0 for DISTGEMM_QUDA_STRUCT_SIZE
 * stride_unit  a DISTGEMM_STRIDE; 0 for DISTGEMM_QUDA_STRIDE_UNIT, or else matrices
 */
distgemm_status distgemm_quda_setup(int comm, size_t struct_size, int stride_unit);

/* blasGEMMQuda with a status. blasGEMMQuda itself has none, so like QUDA's it ends the job after an error. */
distgemm_status distgemm_quda_gemm(const void *a, const void *b, void *c, int use_native, const void *param);

#ifdef __cplusplus
}
#endif

#endif
