/* A planned product on a sub-communicator. Each rank has a stripe of k, and gets some rows of the result.
 *
 *     mpicc sharded_product.c $(pkg-config --cflags --libs distgemm) && mpirun -n 4 ./a.out
 *
 * With -DWITH_CUDA and -lcudart the operands lie on the GPU, and the product is queued on a stream.
 */
#include <distgemm.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

enum { M = 101, N = 67, K = 203 };

static void require(int holds, const char *message) {
    if (holds) return;
    fprintf(stderr, "%s\n", message);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void check(distgemm_status status) { require(status == DISTGEMM_SUCCESS, distgemm_last_error()); }

static double a_value(int64_t i, int64_t l) { return (double)((3 * i + 5 * l) % 17 - 8); }
static double b_value(int64_t l, int64_t j) { return (double)((7 * l + 2 * j) % 13 - 6); }

/* The sum of `count` over the ranks before this one. */
static int64_t first_index(int64_t count, MPI_Comm comm) {
    int64_t end;
    MPI_Scan(&count, &end, 1, MPI_INT64_T, MPI_SUM, comm);
    return end - count;
}

#ifdef WITH_CUDA
static void check_cuda(cudaError_t error) { require(error == cudaSuccess, cudaGetErrorString(error)); }

static void *on_device(const double *host, size_t count) {
    void *device;
    check_cuda(cudaMalloc(&device, count * sizeof *host));
    check_cuda(cudaMemcpy(device, host, count * sizeof *host, cudaMemcpyHostToDevice));
    return device;
}
#endif

static void multiply(MPI_Comm comm) {
    distgemm_context context;
    int64_t backend, transport, device;
    check(distgemm_context_create(MPI_Comm_c2f(comm), NULL, &context));
    check(distgemm_context_info(context, &backend, &transport, &device));

    distgemm_desc desc = distgemm_desc_init(DISTGEMM_FLOAT64, M, N, K);
    desc.a_layout = desc.b_layout = (distgemm_layout){.kind = DISTGEMM_SHARDED, .axis = DISTGEMM_AXIS_K};
    desc.c_layout = (distgemm_layout){.kind = DISTGEMM_SHARDED, .axis = DISTGEMM_AXIS_M};
    desc.blocking = 0;

    int64_t b_shape[3], c_shape[3];
    check(distgemm_local_shape(context, &desc, DISTGEMM_OPERAND_B, b_shape));
    check(distgemm_local_shape(context, &desc, DISTGEMM_OPERAND_C, c_shape));
    int64_t depth = b_shape[1], first_l = first_index(depth, comm);
    int64_t rows = c_shape[1], first_i = first_index(rows, comm);
    double *a = calloc(M * depth, sizeof *a), *b = calloc(depth * N, sizeof *b), *c = calloc(rows * N, sizeof *c);
    for (int64_t l = 0; l < depth; l++) {
        for (int64_t i = 0; i < M; i++) a[i * depth + l] = a_value(i, first_l + l);
        for (int64_t j = 0; j < N; j++) b[l * N + j] = b_value(first_l + l, j);
    }

    void *x = a, *y = b, *z = c, *stream = NULL;
#ifdef WITH_CUDA
    cudaStream_t own;
    check_cuda(cudaSetDevice((int)device));
    check_cuda(cudaStreamCreate(&own));
    x = on_device(a, M * depth), y = on_device(b, depth * N), z = on_device(c, rows * N), stream = own;
#endif

    /* C = A B, and then C = 2 A B + C, from one plan. */
    distgemm_plan plan;
    const distgemm_scalar one = {1, 0}, two = {2, 0};
    check(distgemm_plan_create(context, &desc, x, y, z, NULL, &plan));
    check(distgemm_plan_execute(plan, x, y, z, NULL, NULL, NULL, stream));
    check(distgemm_plan_execute(plan, x, y, z, NULL, &two, &one, stream));
    check(distgemm_synchronize(context));
    check(distgemm_plan_destroy(&plan));
    check(distgemm_context_destroy(&context));

#ifdef WITH_CUDA
    check_cuda(cudaMemcpy(c, z, rows * N * sizeof *c, cudaMemcpyDeviceToHost));
    cudaFree(x), cudaFree(y), cudaFree(z), cudaStreamDestroy(own);
#endif

    int wrong = 0, rank, ranks;
    for (int64_t i = 0; i < rows; i++) {
        for (int64_t j = 0; j < N; j++) {
            double sum = 0;
            for (int64_t l = 0; l < K; l++) sum += a_value(first_i + i, l) * b_value(l, j);
            wrong += c[i * N + j] != 3 * sum;
        }
    }
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT, MPI_SUM, comm);
    require(!wrong, "the result is wrong");
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &ranks);
    if (rank == 0)
        printf("%d x %d x %d is right on %d ranks: %s pointers, %s back end, %s transport\n", M, N, K, ranks,
               z == c ? "host" : "device", backend == DISTGEMM_BACKEND_CUDA ? "cuda" : "cpu",
               transport == DISTGEMM_TRANSPORT_NCCL ? "nccl" : "mpi");
    free(a), free(b), free(c);
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);

    /* Rank 0 has other things to do, unless it is alone. */
    MPI_Comm workers;
    MPI_Comm_split(MPI_COMM_WORLD, rank > 0 || ranks == 1 ? 0 : MPI_UNDEFINED, rank, &workers);
    if (workers != MPI_COMM_NULL) {
        multiply(workers);
        MPI_Comm_free(&workers);
    }
    MPI_Finalize();
    return 0;
}
