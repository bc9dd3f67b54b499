/* The time of a product in ScaLAPACK and in distgemm.
 *
 * The rates are nominal, never measured, and nothing depends on earlier calls: the library that computes decides the
 * result's last bits. So every product is charged distgemm's start. Both libraries send the two smaller operands
 * between the ranks, so messages are left out. Hosts trap floating-point exceptions, so no divisor may be 0.
 */
#include <math.h>

#include "pblas.h"

static const double CORE_FLOAT32_FLOPS = 100e9, GPU_FLOAT32_FLOPS = 20e12;
/* In bytes a second. PANEL is what one more pass over a matrix adds to a core's GEMM, which hides most of it. */
static const double PANEL_BANDWIDTH = 50e9, PACKING_BANDWIDTH = 4e9, HOST_DEVICE_BANDWIDTH = 25e9;
static const double PYTHON_START_SECONDS = 1, CUDA_START_SECONDS = 1, PLANNING_SECONDS = 3e-3;
static const double PANEL_WIDTH = 32; /* netlib's PILAENV, whatever the descriptors' blocks are */
static const double CACHE_LINE_BYTES = 64;

static double element_bytes(const workload *work) { return (work->is_double ? 8 : 4) * (work->is_complex ? 2 : 1); }

static double flops_per_rank(const workload *work) {
    return (work->is_complex ? 8 : 2) * work->share * work->m * work->n * work->k / work->ranks;
}

static double bytes_per_rank(const workload *work, double elements) {
    return elements * element_bytes(work) / work->ranks;
}

static double cpu_gemm_seconds(const workload *work, double cores) {
    return flops_per_rank(work) / (cores * CORE_FLOAT32_FLOPS * (work->is_double ? 0.5 : 1));
}

/* PBLAS leaves the largest operand in place, and passes over it once for each panel of the remaining extent. */
double scalapack_seconds(const workload *work, double cores) {
    double largest = fmax(work->share * work->m * work->n, fmax(work->m, work->n) * work->k);
    double passes = ceil(fmin(fmin(work->m, work->n), work->k) / PANEL_WIDTH);
    return cpu_gemm_seconds(work, cores) + passes * bytes_per_rank(work, largest) / (cores * PANEL_BANDWIDTH);
}

/* A and B are copied once, and C in and out: into tiles on the CPU, and over the host's link to a GPU. */
double distgemm_seconds(const workload *work, double cores, gpu_resources gpu) {
    double copied = bytes_per_rank(work, (work->m + work->n) * work->k + 2 * work->m * work->n);
    double run_bytes = work->block * element_bytes(work); /* each run of a block's column wastes about a line */
    double packing = copied * (1 + CACHE_LINE_BYTES / run_bytes) / PACKING_BANDWIDTH;
    double fixed = PYTHON_START_SECONDS + PLANNING_SECONDS;
    if (!gpu.share) return fixed + packing + cpu_gemm_seconds(work, cores);

    double gemm = flops_per_rank(work) / (GPU_FLOAT32_FLOPS * (work->is_double ? gpu.double_speed : 1));
    /* Ranks that share a GPU take turns at it, and their messages pass through the host. */
    double on_gpu = (CUDA_START_SECONDS + copied / HOST_DEVICE_BANDWIDTH + gemm) / gpu.share;
    return fixed + on_gpu + (gpu.share < 1 ? packing : 0);
}
