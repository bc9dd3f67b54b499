/* QUDA's own test parameters through blasGEMMQuda, as a C caller of either version of QUDA declares it.
 * With an argument, the calls are distributed, and the struct's size comes from the set-up. */
#include <complex.h>
#include <distgemm_quda.h>
#include <float.h>
#include <limits.h>
#include <mpi.h>

#include "expect.h"

typedef struct {
    size_t struct_size;
#if SIZE == 120
    int blas_type;
#endif
    int trans_a, trans_b, m, n, k, lda, ldb, ldc, a_offset, b_offset, c_offset, a_stride, b_stride, c_stride;
    double complex alpha, beta;
#if SIZE == 120
    int inv_mat_size;
#endif
    int batch_count, data_type, data_order;
} QudaBLASParam;

void blasGEMMQuda(void *a, void *b, void *c, int use_native, QudaBLASParam *param);

enum { N = 64, LD = 128, OFFSET = 16, BATCH = 20, COUNT = OFFSET + BATCH * N * LD };
static double complex values[3][COUNT], arrays[3][COUNT];

static double complex get(const void *array, int type, int i) {
    if (type < 2) return type ? ((const double *)array)[i] : ((const float *)array)[i];
    return type == 3 ? ((const double complex *)array)[i] : ((const float complex *)array)[i];
}

static void fill(void *array, double complex *copy, int type) {
    for (int i = 0; i < COUNT; i++) {
        double complex value = drand48() + drand48() * I;
        if (type == 0) ((float *)array)[i] = value;
        if (type == 1) ((double *)array)[i] = value;
        if (type == 2) ((float complex *)array)[i] = value;
        if (type == 3) ((double complex *)array)[i] = value;
        copy[i] = get(array, type, i);
    }
}

static double squared(double complex x) { return creal(x * conj(x)); }

static void test(int type, int is_set_up) {
    QudaBLASParam param = {.struct_size = is_set_up ? (size_t)INT_MIN : sizeof param, .trans_a = 1, .trans_b = 2,
                           .m = N, .n = N, .k = N, .lda = LD, .ldb = LD, .ldc = LD, .a_offset = OFFSET,
                           .b_offset = OFFSET, .c_offset = OFFSET, .a_stride = 1, .b_stride = 1, .c_stride = 1,
                           .alpha = 1 + 2 * I, .beta = -3 + 1.5 * I, .batch_count = BATCH, .data_type = type};
    for (int x = 0; x < 3; x++) fill(arrays[x], values[x], type);
    blasGEMMQuda(arrays[0], arrays[1], arrays[2], type != 1, &param);

    double complex alpha = type < 2 ? 1 : param.alpha, beta = type < 2 ? -3 : param.beta;
    double error = 0, norm = 0, epsilon = type % 2 ? DBL_EPSILON : FLT_EPSILON;
    for (int at = 0; at < COUNT; at++) {
        int j = (at - OFFSET) % LD, i = (at - OFFSET) / LD % N, first = at - i * LD - j;
        if (at < OFFSET || j >= N) {
            EXPECT(get(arrays[2], type, at) == values[2][at]);
            continue;
        }
        double complex sum = 0;
        for (int l = 0; l < N; l++) sum += values[0][first + l * LD + i] * conj(values[1][first + j * LD + l]);
        sum = alpha * sum + beta * values[2][at];
        error += squared(get(arrays[2], type, at) - sum), norm += squared(sum);
    }
    EXPECT(error <= 100 * epsilon * epsilon * norm);
}

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    EXPECT(sizeof(QudaBLASParam) == SIZE);
    if (argc > 1) {
        SUCCEEDS(distgemm_quda_setup(MPI_Comm_c2f(MPI_COMM_WORLD), sizeof(QudaBLASParam), DISTGEMM_STRIDE_MATRICES));
        for (int type = 0; type < 4; type++) test(type, 1);
    } else {
        /* Each rank has data and calls of its own. */
        srand48(rank);
        for (int type = 0; type < (rank ? 1 : 4); type++) test(type, 0);
    }
    if (getenv("FORGET_THE_SIZE") && rank) test(0, 1);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
    puts("done");
    return 0;
}
