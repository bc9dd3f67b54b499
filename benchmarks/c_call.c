/* The caller's side of the c-call row. */
#include <distgemm.h>

static distgemm_context context;
static distgemm_plan plan;

int prepare(int n, void *a, void *b, void *c) {
    distgemm_desc desc = distgemm_desc_init(DISTGEMM_FLOAT32, n, n, n);
    int status = distgemm_context_create(DISTGEMM_NO_COMM, NULL, &context);
    return status ? status : (int)distgemm_plan_create(context, &desc, a, b, c, NULL, &plan);
}

int repeat(int count, void *a, void *b, void *c) {
    int status = 0;
    while (count-- && !status) status = distgemm_plan_execute(plan, a, b, c, NULL, NULL, NULL, NULL);
    return status;
}

int finish(void) { return distgemm_context_destroy(&context); }
