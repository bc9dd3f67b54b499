/* Rank 1 never makes the call. Rank 0 must get a status, and stay in charge of its process. */
#include <distgemm.h>
#include <mpi.h>

#include "expect.h"

int main(void) {
    int rank;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    distgemm_context context;
    distgemm_config config = distgemm_config_init();
    distgemm_desc desc = distgemm_desc_init(DISTGEMM_FLOAT64, 1, 1, 1);
    double x = 2, y = 0;
    SUCCEEDS(distgemm_context_create(DISTGEMM_NO_COMM, NULL, &context)); /* so that no rank is slow to start */
    MPI_Barrier(MPI_COMM_WORLD);
    config.timeout = 3;
    SUCCEEDS(distgemm_context_create(MPI_Comm_c2f(MPI_COMM_WORLD), &config, &context));
    if (rank == 0) {
        FAILS(distgemm_gemm(context, &desc, &x, &x, &y, NULL, NULL), COMMUNICATION, "rank 1 did not answer");
        FAILS(distgemm_gemm(context, &desc, &x, &x, &y, NULL, NULL), COMMUNICATION, "failed earlier");
        SUCCEEDS(distgemm_context_destroy(&context));
        MPI_Abort(MPI_COMM_WORLD, 42);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    return 70;
}
