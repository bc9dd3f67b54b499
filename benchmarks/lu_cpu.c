/* A ScaLAPACK program that knows nothing of distgemm. It prints the seconds of its one PDGETRF, on a row of processes.
 *
 * usage: lu N BLOCK. Process p reads its columns from the file a<p>, and writes lu<p> and pivots<p>.
 */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

void Cblacs_pinfo(int *rank, int *ranks);
void Cblacs_get(int context, int what, int *value);
void Cblacs_gridinit(int *context, const char *order, int rows, int columns);
void Cblacs_barrier(int context, const char *scope);
void Cblacs_exit(int keeps_mpi);
int numroc_(const int *extent, const int *block, const int *place, const int *source, const int *owners);
void pdgetrf_(const int *m, const int *n, double *a, const int *ia, const int *ja, const int *descriptor, int *pivots,
              int *info);

static void transfer(const char *stem, int rank, const char *mode, void *data, size_t bytes) {
    char name[32];
    snprintf(name, sizeof name, "%s%d", stem, rank);
    FILE *file = fopen(name, mode);
    if (!file || (*mode == 'r' ? fread(data, 1, bytes, file) : fwrite(data, 1, bytes, file)) != bytes || fclose(file)) {
        perror(name);
        exit(EXIT_FAILURE);
    }
}

static double time_after_barrier(int context) {
    struct timespec now;
    Cblacs_barrier(context, "All");
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

int main(int argc, char **argv) {
    if (argc != 3) return EXIT_FAILURE;
    int n = atoi(argv[1]), block = atoi(argv[2]), zero = 0, one = 1, rank, ranks, context, info;
    Cblacs_pinfo(&rank, &ranks);
    Cblacs_get(-1, 0, &context);
    Cblacs_gridinit(&context, "Row", 1, ranks);
    int descriptor[] = {1, context, n, n, block, block, 0, 0, n}, *pivots = calloc(n + block, sizeof *pivots);
    size_t bytes = sizeof(double) * n * numroc_(&n, &block, &rank, &zero, &ranks);
    double *a = malloc(bytes);
    transfer("a", rank, "rb", a, bytes);

    double start = time_after_barrier(context);
    pdgetrf_(&n, &n, a, &one, &one, descriptor, pivots, &info);
    double seconds = time_after_barrier(context) - start;

    transfer("lu", rank, "wb", a, bytes);
    transfer("pivots", rank, "wb", pivots, n * sizeof *pivots);
    if (rank == 0) printf("%.9f\n", seconds);
    Cblacs_exit(0);
    return info != 0;
}
