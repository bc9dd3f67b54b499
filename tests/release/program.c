/* A caller whose structs end where readable memory does, so that the library cannot touch a byte beyond them. */
#define _DEFAULT_SOURCE
#include <distgemm.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

static void *before_a_wall(const void *value, size_t size) {
    size_t page = sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(pages + page, page, PROT_NONE);
    return memcpy(pages + page - size, value, size);
}

int main(void) {
    double a[] = {1, 2, 3, 4}, b[] = {5, 6, 7, 8}, c[4], d[4];
    distgemm_config new_config = distgemm_config_init();
    distgemm_desc new_desc = distgemm_desc_init(DISTGEMM_FLOAT64, 2, 2, 2);
    distgemm_config *config = before_a_wall(&new_config, sizeof new_config);
    distgemm_desc *desc = before_a_wall(&new_desc, sizeof new_desc);
    config->backend = DISTGEMM_BACKEND_CPU;
    desc->alpha.re = 2;

    distgemm_context context;
    distgemm_plan plan;
    int64_t shape[3];
    if (distgemm_context_create(DISTGEMM_NO_COMM, config, &context) ||
        distgemm_local_shape(context, desc, DISTGEMM_OPERAND_D, shape) ||
        distgemm_gemm(context, desc, a, b, c, NULL, NULL) ||
        distgemm_plan_create(context, desc, a, b, NULL, d, &plan) ||
        distgemm_plan_execute(plan, b, a, NULL, d, NULL, NULL, NULL)) {
        puts(distgemm_last_error());
        return 1;
    }
    printf("%g %g %g %g, %g %g %g %g\n", c[0], c[1], c[2], c[3], d[0], d[1], d[2], d[3]);

    for (int change = -8; change <= 4096; change += 4104) {
        desc->struct_size = sizeof *desc + change;
        if (distgemm_gemm(context, desc, a, b, c, NULL, NULL) == DISTGEMM_ERROR_ARGUMENT) puts(distgemm_last_error());
    }
    return distgemm_context_destroy(&context);
}
