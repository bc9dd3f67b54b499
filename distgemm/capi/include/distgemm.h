/* distgemm from C and C++: D = epilog(alpha op(A) op(B) + beta C + bias), on the ranks of a communicator.
 *
 * A function that fails returns a status other than DISTGEMM_SUCCESS, and distgemm_last_error() says why.
 * Every rank of the context calls the functions marked "collective", in the same order; an error in one
 * rank's arguments is then returned on all of them, before anything is written.
 */
#ifndef DISTGEMM_H
#define DISTGEMM_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Where the defaults below have this value, it lets distgemm work the field out. */
#define DISTGEMM_UNSET (-INT64_MAX)

typedef enum {
    DISTGEMM_SUCCESS = 0,
    DISTGEMM_ERROR_ARGUMENT = 1,
    DISTGEMM_ERROR_UNSUPPORTED = 2,
    DISTGEMM_ERROR_MEMORY = 3,
    DISTGEMM_ERROR_COMMUNICATION = 4, /* the context is lost; the host should end the job */
    DISTGEMM_ERROR_ENVIRONMENT = 5,   /* Python or the distgemm package could not be loaded */
    DISTGEMM_ERROR_OTHER = 6
} distgemm_status;

/* In place of a communicator: this process alone, with or without MPI. */
enum { DISTGEMM_NO_COMM = -1 };

/* In a descriptor's split[0], with the others 0: the best-priced schedules are timed, and the fastest is kept. */
enum { DISTGEMM_SPLIT_TUNE = -1 };

/* In each of the following sets, 0 is the default. */
enum { DISTGEMM_BACKEND_CUDA = 1, DISTGEMM_BACKEND_CPU = 2 };
enum { DISTGEMM_TRANSPORT_NCCL = 1, DISTGEMM_TRANSPORT_MPI = 2 };
enum { DISTGEMM_CHECK_FIRST = 0, DISTGEMM_CHECK_ALWAYS = 1, DISTGEMM_CHECK_NEVER = 2 };
enum { DISTGEMM_OP_N = 0, DISTGEMM_OP_T = 1, DISTGEMM_OP_C = 2 };
enum { DISTGEMM_ORDER_ROW = 0, DISTGEMM_ORDER_COL = 1 };
enum { DISTGEMM_FILL_FULL = 0, DISTGEMM_FILL_LOWER = 1, DISTGEMM_FILL_UPPER = 2 };
enum { DISTGEMM_AXIS_BATCH = 0, DISTGEMM_AXIS_M = 1, DISTGEMM_AXIS_N = 2, DISTGEMM_AXIS_K = 3 };
enum { DISTGEMM_OPERAND_A = 0, DISTGEMM_OPERAND_B = 1, DISTGEMM_OPERAND_C = 2, DISTGEMM_OPERAND_D = 3 };
enum {
    DISTGEMM_FLOAT32 = 1,
    DISTGEMM_FLOAT64 = 2,
    DISTGEMM_COMPLEX64 = 3,
    DISTGEMM_COMPLEX128 = 4,
    DISTGEMM_FLOAT16 = 5,
    DISTGEMM_BFLOAT16 = 6,
    DISTGEMM_FLOAT8_E4M3FN = 7,
    DISTGEMM_FLOAT8_E5M2 = 8,
    DISTGEMM_INT8 = 9,
    DISTGEMM_INT4 = 10, /* one to a byte, in its low bits */
    DISTGEMM_INT32 = 11
};
enum {
    DISTGEMM_REPLICATED = 1,
    DISTGEMM_ROOT = 2,
    DISTGEMM_SHARDED = 3,
    DISTGEMM_BLOCK_CYCLIC = 4,
    DISTGEMM_BOX = 5,
    DISTGEMM_PARTIAL = 6
};
enum {
    DISTGEMM_COMPUTE_16F = 1,
    DISTGEMM_COMPUTE_32F = 2,
    DISTGEMM_COMPUTE_32F_FAST_TF32 = 3,
    DISTGEMM_COMPUTE_32F_FAST_16F = 4,
    DISTGEMM_COMPUTE_32F_FAST_16BF = 5,
    DISTGEMM_COMPUTE_64F = 6,
    DISTGEMM_COMPUTE_32I = 7,
    DISTGEMM_COMPUTE_EMULATED = 8
};
enum {
    DISTGEMM_EPILOG_RELU = 1,
    DISTGEMM_EPILOG_GELU = 2,
    DISTGEMM_EPILOG_BIAS = 3,
    DISTGEMM_EPILOG_RELU_BIAS = 4,
    DISTGEMM_EPILOG_GELU_BIAS = 5
};
enum {
    DISTGEMM_ALGO_DEFAULT_TENSOR_OP = 1,
    DISTGEMM_ALGO_AUTOTUNE = 2,
    DISTGEMM_ALGO0 = 100,          /* plus 0 to 17 */
    DISTGEMM_ALGO0_TENSOR_OP = 200 /* plus 0 to 2 */
};

/* Handles. An id is never used twice, and 0 is none. */
typedef struct { int64_t id; } distgemm_context;
typedef struct { int64_t id; } distgemm_plan;

typedef struct { double re, im; } distgemm_scalar;

typedef struct {
    int64_t struct_size;
    int64_t backend;      /* by default cuda if the rank sees a GPU */
    int64_t transport;    /* by default nccl if every rank has a GPU of its own */
    int64_t device;       /* by default the thread's current GPU, or without one by the rank's place on its node */
    int64_t memory_limit; /* bytes of workspace */
    int64_t check_replicas;
    double timeout;      /* seconds to wait for other ranks; 0 is the default */
    const char *machine; /* a file from `distgemm info --save` */
} distgemm_config;

/* How an operand lies on the ranks. It sees the operand as (batch, rows, columns) as stored, and counts from 0. */
typedef struct {
    int64_t kind;         /* by default replicated, but C and D follow each other */
    int64_t root;         /* ROOT: the rank that holds all; the others' pointers are not used */
    int64_t axis;         /* SHARDED */
    const int64_t *sizes; /* SHARDED: one for each rank; NULL follows another operand's, or cuts evenly */
    int64_t grid[2], block[2], source[2], order; /* BLOCK_CYCLIC; order is how the ranks fill the grid */
    int64_t start[3], shape[3];                  /* BOX: this rank's own */
} distgemm_layout;

/* A bias or a scale, whole on every rank. It is absent while all three fields are 0. */
typedef struct {
    const void *data;
    int64_t length;
    int64_t dtype;
} distgemm_vector;

/* Start from distgemm_desc_init(). m, n, k and batch_count are global. Leading dimensions, offsets and strides
 * count elements and describe this rank's own part. D's unset fields follow C's. */
typedef struct {
    int64_t struct_size;
    int64_t m, n, k, batch_count;
    int64_t trans_a, trans_b, order;
    distgemm_scalar alpha, beta;
    int64_t dtype;                              /* of every operand that has none of its own */
    int64_t a_dtype, b_dtype, c_dtype, d_dtype; /* as stored */
    int64_t lda, ldb, ldc, ldd;                 /* by default tight */
    int64_t a_offset, b_offset, c_offset, d_offset;
    int64_t a_stride, b_stride, c_stride, d_stride; /* by default one matrix; 0 shares one among the batch */
    distgemm_layout a_layout, b_layout, c_layout, d_layout;
    distgemm_vector bias, a_scale, b_scale, d_scale;

    int64_t split[4];               /* ranks along each DISTGEMM_AXIS, where 0 means 1; all 0 lets distgemm choose */
    int64_t type_a, type_b, type_c; /* round the operand to this type first */
    int64_t compute_type, scale_type, reduce_type;
    int64_t epilog, algo, max_workspace_bytes;
    int64_t fast_accum, reproducible, blocking; /* 0 or 1 */
    int64_t fill;
} distgemm_desc;

/* Products of unequal shapes, whole on every rank. Start from distgemm_grouped_desc_init(). Each array is in host
 * memory, has `count` entries, and is copied. Products that name the same block of C add into it. */
typedef struct {
    int64_t struct_size, count;
    const int64_t *m, *n, *k;
    const int64_t *lda, *ldb, *ldc;                /* NULL: tight */
    const int64_t *a_offset, *b_offset, *c_offset; /* NULL: one matrix after another */
    int64_t trans_a, trans_b, order;
    distgemm_scalar alpha, beta;
    int64_t dtype, compute_type, blocking;
} distgemm_grouped_desc;

/* These three are inline so that struct_size is that of the header which the caller was compiled with. */
static inline distgemm_config distgemm_config_init(void) {
    distgemm_config config;
    memset(&config, 0, sizeof config);
    config.struct_size = sizeof config;
    config.device = config.memory_limit = DISTGEMM_UNSET;
    return config;
}

/* One tight, row-major, replicated product with alpha = 1 and beta = 0. */
static inline distgemm_desc distgemm_desc_init(int64_t dtype, int64_t m, int64_t n, int64_t k) {
    distgemm_desc desc;
    memset(&desc, 0, sizeof desc);
    desc.struct_size = sizeof desc;
    desc.dtype = dtype;
    desc.m = m;
    desc.n = n;
    desc.k = k;
    desc.alpha.re = 1;
    desc.batch_count = desc.blocking = 1;
    desc.lda = desc.ldb = desc.ldc = desc.ldd = desc.d_offset = desc.max_workspace_bytes = DISTGEMM_UNSET;
    desc.a_stride = desc.b_stride = desc.c_stride = desc.d_stride = DISTGEMM_UNSET;
    return desc;
}

/* Tight, row-major products with alpha = 1 and beta = 0. */
static inline distgemm_grouped_desc distgemm_grouped_desc_init(int64_t dtype, int64_t count, const int64_t *m,
                                                               const int64_t *n, const int64_t *k) {
    distgemm_grouped_desc desc;
    memset(&desc, 0, sizeof desc);
    desc.struct_size = sizeof desc;
    desc.dtype = dtype;
    desc.count = count;
    desc.m = m;
    desc.n = n;
    desc.k = k;
    desc.alpha.re = 1;
    desc.blocking = 1;
    return desc;
}

/* The message of this thread's latest failure. */
const char *distgemm_last_error(void);

/* Collective. `comm` is MPI_Comm_c2f() of an intracommunicator, which may be freed afterwards. `config` may be NULL. */
distgemm_status distgemm_context_create(int comm, const distgemm_config *config, distgemm_context *context);

/* Collective. Waits for queued work, destroys the context's plans, and sets the handle to none. */
distgemm_status distgemm_context_destroy(distgemm_context *context);

/* What the context chose. `device` is -1 on the CPU. Any of the three may be NULL. */
distgemm_status distgemm_context_info(distgemm_context context, int64_t *backend, int64_t *transport, int64_t *device);

/* This rank's part of a DISTGEMM_OPERAND, as (batch, rows, columns) as stored. */
distgemm_status distgemm_local_shape(distgemm_context context, const distgemm_desc *desc, int operand,
                                     int64_t shape[3]);

/* Collective. Each pointer is to host or device memory, and may be NULL where this rank's part is empty.
 * With d NULL, C is updated in place. `stream` is a cudaStream_t; NULL is the default stream. */
distgemm_status distgemm_gemm(distgemm_context context, const distgemm_desc *desc, const void *a, const void *b,
                              void *c, void *d, void *stream);

/* Collective. No element is read or written: the pointers show where operands lie and how they are aligned.
 * The plan copies the descriptor, and keeps the addresses of its bias and scales. */
distgemm_status distgemm_plan_create(distgemm_context context, const distgemm_desc *desc, const void *a, const void *b,
                                     void *c, void *d, distgemm_plan *plan);

/* Collective. The same two for products of unequal shapes, which update C in place. */
distgemm_status distgemm_grouped_gemm(distgemm_context context, const distgemm_grouped_desc *desc, const void *a,
                                      const void *b, void *c, void *stream);
distgemm_status distgemm_grouped_plan_create(distgemm_context context, const distgemm_grouped_desc *desc, const void *a,
                                             const void *b, void *c, distgemm_plan *plan);

/* Collective. The pointers may be others than at planning. alpha and beta may be NULL for the descriptor's. */
distgemm_status distgemm_plan_execute(distgemm_plan plan, const void *a, const void *b, void *c, void *d,
                                      const distgemm_scalar *alpha, const distgemm_scalar *beta, void *stream);

/* The grid, offsets, collectives, kernel and memory. The text lasts until the plan is explained again or destroyed. */
distgemm_status distgemm_plan_explain(distgemm_plan plan, const char **text);

/* Sets the handle to none. */
distgemm_status distgemm_plan_destroy(distgemm_plan *plan);

/* Waits for this rank's calls with blocking = 0, and reports whatever failed in them. */
distgemm_status distgemm_synchronize(distgemm_context context);

#ifdef __cplusplus
}
#endif

#endif
