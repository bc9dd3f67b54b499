/* The functions of distgemm.h. Python checks the arguments, so that every rank hears of one rank's error. */
#include "private.h"

#define ID(handle) ((long long)(handle).id) /* format L */

distgemm_status distgemm_context_create(int comm, const distgemm_config *config, distgemm_context *context) {
    if (context) context->id = 0;
    return distgemm_private_call("context_create", "(iKKi)", comm, ADDRESS(config), ADDRESS(context),
                                 distgemm_private_current_device());
}

static distgemm_status destroy(const char *function, int64_t *id) {
    long long old = id ? *id : 0;
    if (!old) return DISTGEMM_SUCCESS;
    *id = 0;
    return distgemm_private_call(function, "(L)", old);
}

distgemm_status distgemm_context_destroy(distgemm_context *context) {
    return destroy("context_destroy", context ? &context->id : NULL);
}

distgemm_status distgemm_context_info(distgemm_context context, int64_t *backend, int64_t *transport, int64_t *device) {
    return distgemm_private_call("context_info", "(LKKK)", ID(context), ADDRESS(backend), ADDRESS(transport),
                                 ADDRESS(device));
}

distgemm_status distgemm_local_shape(distgemm_context context, const distgemm_desc *desc, int operand,
                                     int64_t shape[3]) {
    return distgemm_private_call("local_shape", "(LKiK)", ID(context), ADDRESS(desc), operand, ADDRESS(shape));
}

distgemm_status distgemm_gemm(distgemm_context context, const distgemm_desc *desc, const void *a, const void *b,
                              void *c, void *d, void *stream) {
    return distgemm_private_call("gemm", "(LK(KiKiKiKi)K)", ID(context), ADDRESS(desc), OPERAND(a), OPERAND(b),
                                 OPERAND(c), OPERAND(d), ADDRESS(stream));
}

distgemm_status distgemm_plan_create(distgemm_context context, const distgemm_desc *desc, const void *a, const void *b,
                                     void *c, void *d, distgemm_plan *plan) {
    if (plan) plan->id = 0;
    return distgemm_private_call("plan_create", "(LK(KiKiKiKi)K)", ID(context), ADDRESS(desc), OPERAND(a), OPERAND(b),
                                 OPERAND(c), OPERAND(d), ADDRESS(plan));
}

distgemm_status distgemm_grouped_gemm(distgemm_context context, const distgemm_grouped_desc *desc, const void *a,
                                      const void *b, void *c, void *stream) {
    return distgemm_private_call("gemm", "(LK(KiKiKiKi)Ki)", ID(context), ADDRESS(desc), OPERAND(a), OPERAND(b),
                                 OPERAND(c), OPERAND(NULL), ADDRESS(stream), 1);
}

distgemm_status distgemm_grouped_plan_create(distgemm_context context, const distgemm_grouped_desc *desc, const void *a,
                                             const void *b, void *c, distgemm_plan *plan) {
    if (plan) plan->id = 0;
    return distgemm_private_call("plan_create", "(LK(KiKiKiKi)Ki)", ID(context), ADDRESS(desc), OPERAND(a), OPERAND(b),
                                 OPERAND(c), OPERAND(NULL), ADDRESS(plan), 1);
}

distgemm_status distgemm_plan_execute(distgemm_plan plan, const void *a, const void *b, void *c, void *d,
                                      const distgemm_scalar *alpha, const distgemm_scalar *beta, void *stream) {
    return distgemm_private_call("plan_execute", "(L(KiKiKiKi)KKK)", ID(plan), OPERAND(a), OPERAND(b), OPERAND(c),
                                 OPERAND(d), ADDRESS(alpha), ADDRESS(beta), ADDRESS(stream));
}

distgemm_status distgemm_plan_explain(distgemm_plan plan, const char **text) {
    return distgemm_private_call("plan_explain", "(LK)", ID(plan), ADDRESS(text));
}

distgemm_status distgemm_plan_destroy(distgemm_plan *plan) { return destroy("plan_destroy", plan ? &plan->id : NULL); }

distgemm_status distgemm_synchronize(distgemm_context context) {
    return distgemm_private_call("synchronize", "(L)", ID(context));
}
