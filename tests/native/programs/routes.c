/* Calls PDGEMM on a row of processes, with operands that are never touched: tripwire.c ends the job if ScaLAPACK gets
 * the product. usage: routes M N K ALPHA */
#include <stdlib.h>

void Cblacs_pinfo(int *rank, int *ranks);
void Cblacs_get(int context, int what, int *value);
void Cblacs_gridinit(int *context, const char *order, int rows, int columns);
void pdgemm_(const char *transa, const char *transb, ...);

int main(int argc, char **argv) {
    if (argc != 5) return EXIT_FAILURE;
    int m = atoi(argv[1]), n = atoi(argv[2]), k = atoi(argv[3]), one = 1, rank, ranks, context;
    double alpha = atof(argv[4]), beta = 1;
    Cblacs_pinfo(&rank, &ranks);
    Cblacs_get(-1, 0, &context);
    Cblacs_gridinit(&context, "Row", 1, ranks);
    int a[] = {1, context, m, k, 64, 64, 0, 0, m}, b[] = {1, context, k, n, 64, 64, 0, 0, k};
    int c[] = {1, context, m, n, 64, 64, 0, 0, m};
    /* distgemm refuses NULL for a part that has elements, which ends the job too. */
    pdgemm_("N", "N", &m, &n, &k, &alpha, &beta, &one, &one, a, NULL, &one, &one, b, &beta, NULL, &one, &one, c);
    _Exit(70);
}
