/* Prints a product, or else the message and exits with the status. */
#include <distgemm.h>
#include <stdio.h>

int main(void) {
    double a[] = {1, 2, 3, 4}, b[] = {5, 6, 7, 8}, c[4];
    distgemm_desc desc = distgemm_desc_init(DISTGEMM_FLOAT64, 2, 2, 2);
    distgemm_context context;
    distgemm_status status = distgemm_context_create(DISTGEMM_NO_COMM, NULL, &context);
    if (!status) status = distgemm_gemm(context, &desc, a, b, c, NULL, NULL);
    if (status)
        puts(distgemm_last_error());
    else
        printf("%g %g %g %g\n", c[0], c[1], c[2], c[3]);
    return status;
}
