/* What the files of libdistgemm_scalapack.so share. */
#ifndef DISTGEMM_PBLAS_H
#define DISTGEMM_PBLAS_H

/* The host's BLACS. It is bound on first use, so that the library can be preloaded into processes that have none. */
void Cblacs_abort(int context, int status);

#pragma GCC visibility push(hidden)

/* Places in a descriptor of 11 entries. */
enum { CONTEXT = 1, ROW_BLOCK = 6, DESCRIPTOR_LENGTH = 11 };

/* pblas.py reads these three, as ints in this order. */
typedef struct {
    int comm; /* Fortran's handle */
    int rows, columns, row, column;
} process_grid;

typedef struct {
    int row, column, descriptor[DESCRIPTOR_LENGTH];
} submatrix;

typedef struct {
    process_grid grid;
    int m, n, k;
    submatrix a, b, c;
} product;

/* cost.c */

/* All that the cost of a product depends on. It is the same on every rank. */
typedef struct {
    double m, n, k, ranks;
    double block; /* the fewest rows in a block of any operand */
    int is_double, is_complex;
    double share; /* of the result that is computed */
} workload;

/* What a rank has to compute with, at the least. */
typedef struct {
    double share;        /* 1 for a GPU of its own, less where ranks share one, and 0 for none */
    double double_speed; /* of float64, as a fraction of float32's */
} gpu_resources;

double scalapack_seconds(const workload *work, double cores);
double distgemm_seconds(const workload *work, double cores, gpu_resources gpu);

/* grids.c */

/* What the ranks of a grid have agreed on. It lives until BLACS_GRIDEXIT. */
typedef struct {
    int context;
    process_grid grid;
    int can_forward; /* every rank has ScaLAPACK's own routines */
    int has_threshold;
    double threshold;   /* DISTGEMM_SCALAPACK_FORWARD_BELOW */
    double cores;       /* for the BLAS of the rank that has most */
    int uses_cuda;      /* some rank had started CUDA by the grid's first product */
    int has_found_gpus; /* `gpu` is known */
    gpu_resources gpu;
    int logs;    /* this rank's own setting */
    int backend; /* of distgemm's context on the grid, or 0 before it is opened */
} grid_state;

#define FORWARD_BELOW "DISTGEMM_SCALAPACK_FORWARD_BELOW"

/* All three are collective, but the first two send messages only once for each grid. */
grid_state *state_of_grid(int context, const process_grid *grid, int can_forward, const char *routine);
gpu_resources gpus_of_grid(grid_state *state);
int on_any_rank(const grid_state *state, int condition);

_Noreturn void end_job(int context, const char *routine, const char *message);

#pragma GCC visibility pop

#endif
