/* PBLAS's P?GEMM, P?SYRK and P?HERK. The grids, the checks of arguments and the reports of errors are the host's own
 * ScaLAPACK's. */
#include <ctype.h>
#include <dlfcn.h>
#include <link.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "pblas.h"
#include "private.h"

void Cblacs_gridinfo(int context, int *rows, int *columns, int *row, int *column);
void blacs_get_(const int *context, const int *what, int *value);
void PB_CargFtoC(int i, int j, const int *given, int *row, int *column, int *descriptor);
void PB_Cchkmat(int context, const char *routine, const char *name, int rows, int rows_place, int columns,
                int columns_place, int row, int column, const int *descriptor, int descriptor_place, int *info);
void PB_Cwarn(int context, int line, const char *routine, const char *format, ...);
void PB_Cabort(int context, const char *routine, int info);

enum { GRID_COMMUNICATOR = 10 }; /* what BLACS_GET is asked for */
/* Places in P?GEMM's list of arguments, by which PBLAS names a bad one. Then those that differ in a rank-k update's. */
enum { AT_TRANSA = 1, AT_TRANSB, AT_M, AT_N, AT_K, AT_DESCA = 10, AT_DESCB = 14, AT_DESCC = 19 };
enum { AT_UPLO = 1, AT_TRANS, UPDATE_AT_N, UPDATE_AT_K, UPDATE_AT_DESCA = 9, UPDATE_AT_DESCC = 14 };

#define GEMM_PARAMETERS \
    const char *transa, const char *transb, const int *m, const int *n, const int *k, const void *alpha, \
        const void *a, const int *ia, const int *ja, const int *desca, const void *b, const int *ib, const int *jb, \
        const int *descb, const void *beta, void *c, const int *ic, const int *jc, const int *descc
#define GEMM_ARGUMENTS transa, transb, m, n, k, alpha, a, ia, ja, desca, b, ib, jb, descb, beta, c, ic, jc, descc
#define UPDATE_PARAMETERS \
    const char *uplo, const char *trans, const int *n, const int *k, const void *alpha, const void *a, const int *ia, \
        const int *ja, const int *desca, const void *beta, void *c, const int *ic, const int *jc, const int *descc
#define UPDATE_ARGUMENTS uplo, trans, n, k, alpha, a, ia, ja, desca, beta, c, ic, jc, descc
typedef void pgemm(GEMM_PARAMETERS);
typedef void rank_k_update(UPDATE_PARAMETERS);

typedef enum { GEMM, SYRK, HERK } routine_kind;

typedef struct {
    const char *name, *symbol;
    routine_kind kind;
    int is_double, is_complex;
    void *scalapacks; /* NULL if ScaLAPACK is linked statically, so that ours has taken its place */
} pblas_routine;

enum { PSGEMM, PDGEMM, PCGEMM, PZGEMM, PSSYRK, PDSYRK, PCSYRK, PZSYRK, PCHERK, PZHERK, ROUTINES };
static pblas_routine routines[ROUTINES] = {
    {"PSGEMM", "psgemm_", GEMM, 0, 0, NULL}, {"PDGEMM", "pdgemm_", GEMM, 1, 0, NULL},
    {"PCGEMM", "pcgemm_", GEMM, 0, 1, NULL}, {"PZGEMM", "pzgemm_", GEMM, 1, 1, NULL},
    {"PSSYRK", "pssyrk_", SYRK, 0, 0, NULL}, {"PDSYRK", "pdsyrk_", SYRK, 1, 0, NULL},
    {"PCSYRK", "pcsyrk_", SYRK, 0, 1, NULL}, {"PZSYRK", "pzsyrk_", SYRK, 1, 1, NULL},
    {"PCHERK", "pcherk_", HERK, 0, 1, NULL}, {"PZHERK", "pzherk_", HERK, 1, 1, NULL},
};

/* Which library multiplies, and for the log why: a reason, or else the two costs. */
typedef struct {
    int is_forwarded;
    const char *reason;
    double scalapack_seconds, distgemm_seconds;
} route;

static void *scalapack;
static int can_forward;
static pthread_once_t once = PTHREAD_ONCE_INIT;

static void find_routines(const void *scalapack_base) {
    can_forward = 1;
    for (pblas_routine *routine = routines; routine < routines + ROUTINES; routine++) {
        void *symbol = dlsym(scalapack, routine->symbol);
        Dl_info home;
        if (symbol && dladdr(symbol, &home) && home.dli_fbase == scalapack_base) routine->scalapacks = symbol;
        can_forward &= routine->scalapacks != NULL;
    }
}

/* Makes ScaLAPACK's symbols global, which they are not if it came with a plug-in or a Python extension. */
static void find_scalapack(void) {
    struct link_map *loaded = NULL;
    dlinfo(dlopen(NULL, RTLD_LAZY), RTLD_DI_LINKMAP, &loaded);
    for (; loaded && !scalapack; loaded = loaded->l_next) {
        void *handle = dlopen(loaded->l_name[0] ? loaded->l_name : NULL, RTLD_LAZY | RTLD_NOLOAD);
        void *symbol = handle ? dlsym(handle, "PB_Cchkmat") : NULL;
        Dl_info home;
        if (symbol && dladdr(symbol, &home)) {
            scalapack = dlopen(home.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_GLOBAL);
            if (!scalapack) scalapack = handle; /* it is part of the executable */
            find_routines(home.dli_fbase);
        } else if (handle) {
            dlclose(handle);
        }
    }
}

static void check_factor(int context, const char *routine, const char *name, int trans, const int extents[2],
                         const int places[2], const submatrix *x, int descriptor_place, int *info) {
    int rows = trans != 'N', columns = !rows;
    PB_Cchkmat(context, routine, name, extents[rows], places[rows], extents[columns], places[columns], x->row,
               x->column, x->descriptor, descriptor_place, info);
}

/* Unless an earlier argument is bad, makes `info` name this one if it is none of `allowed`. */
static void check_letter(int context, const char *routine, const char *name, char letter, const char *allowed,
                         int place, int *info) {
    if (*info || memchr(allowed, letter, strlen(allowed))) return;
    PB_Cwarn(context, -1, routine, "Illegal %s = %c\n", name, letter);
    *info = -place;
}

/* PBLAS's INFO: 0, or minus the place of the first bad argument. */
static int check_gemm(int context, const char *routine, const char trans[2], const product *p) {
    int info = 0;
    if (p->grid.rows == -1) return -(100 * AT_DESCA + CONTEXT + 1);
    check_letter(context, routine, "TRANSA", trans[0], "NTC", AT_TRANSA, &info);
    check_letter(context, routine, "TRANSB", trans[1], "NTC", AT_TRANSB, &info);
    check_factor(context, routine, "A", trans[0], (int[]){p->m, p->k}, (int[]){AT_M, AT_K}, &p->a, AT_DESCA, &info);
    check_factor(context, routine, "B", trans[1], (int[]){p->k, p->n}, (int[]){AT_K, AT_N}, &p->b, AT_DESCB, &info);
    check_factor(context, routine, "C", 'N', (int[]){p->m, p->n}, (int[]){AT_M, AT_N}, &p->c, AT_DESCC, &info);
    return info;
}

static int check_update(int context, const pblas_routine *routine, char uplo, char trans, const product *p) {
    const char *name = routine->name, *allowed = routine->kind == HERK ? "NC" : routine->is_complex ? "NT" : "NTC";
    const int of_a[] = {UPDATE_AT_N, UPDATE_AT_K}, of_c[] = {UPDATE_AT_N, UPDATE_AT_N};
    int info = 0;
    if (p->grid.rows == -1) return -(100 * UPDATE_AT_DESCA + CONTEXT + 1);
    check_letter(context, name, "UPLO", uplo, "UL", AT_UPLO, &info);
    check_letter(context, name, "TRANS", trans, allowed, AT_TRANS, &info);
    check_factor(context, name, "A", trans, (int[]){p->n, p->k}, of_a, &p->a, UPDATE_AT_DESCA, &info);
    check_factor(context, name, "C", 'N', (int[]){p->n, p->n}, of_c, &p->c, UPDATE_AT_DESCC, &info);
    return info;
}

static int is_zero(const pblas_routine *routine, const void *scalar) {
    for (int part = 0; part <= (routine->is_complex && routine->kind != HERK); part++) {
        double value = routine->is_double ? ((const double *)scalar)[part] : ((const float *)scalar)[part];
        if (value != 0) return 0;
    }
    return 1;
}

static workload workload_of(const pblas_routine *routine, const product *p, const void *alpha) {
    return (workload){
        .m = p->m,
        .n = p->n,
        .k = is_zero(routine, alpha) ? 0 : p->k,
        .ranks = p->grid.rows * p->grid.columns,
        .block = fmin(fmin(p->a.descriptor[ROW_BLOCK], p->b.descriptor[ROW_BLOCK]), p->c.descriptor[ROW_BLOCK]),
        .is_double = routine->is_double,
        .is_complex = routine->is_complex,
        .share = routine->kind == GEMM ? 1 : 0.5,
    };
}

static route cheaper_route(grid_state *state, const workload *work) {
    const gpu_resources no_gpu = {0, 0}, best_gpu = {1, 1};
    double theirs = scalapack_seconds(work, state->cores);
    double ours = fmin(distgemm_seconds(work, state->cores, no_gpu), distgemm_seconds(work, state->cores, best_gpu));
    double to_beat = 0.95 * theirs; /* the rates are nominal, so a near tie leaves the program as it was */
    /* To look for GPUs starts the CUDA driver, which takes time too, so it waits for a product that might win. */
    if (ours < to_beat) ours = distgemm_seconds(work, state->cores, gpus_of_grid(state));
    return (route){.is_forwarded = ours >= to_beat, .scalapack_seconds = theirs, .distgemm_seconds = ours};
}

/* It reads only global arguments and what the ranks have agreed on, so all take the same route. */
static route choose_route(grid_state *state, const pblas_routine *routine, const product *p, const void *alpha) {
    if (!state->can_forward) return (route){.reason = "no shared ScaLAPACK library has this routine"};
    if (!state->has_threshold) {
        workload work = workload_of(routine, p, alpha);
        return cheaper_route(state, &work);
    }
    if ((double)p->m * p->n * p->k < state->threshold)
        return (route){.is_forwarded = 1, .reason = "m·n·k is below " FORWARD_BELOW};
    return (route){.reason = "m·n·k is not below " FORWARD_BELOW};
}

/* Whether any rank has an operand that ScaLAPACK cannot read. Only programs that use CUDA pay for the message. */
static int has_device_operand(const grid_state *state, const char *routine, const void *a, const void *b,
                              const void *c) {
    int is_on_device =
        distgemm_private_device_of(a) >= 0 || distgemm_private_device_of(b) >= 0 || distgemm_private_device_of(c) >= 0;
    if (state->uses_cuda) return on_any_rank(state, is_on_device);
    if (is_on_device)
        end_job(state->context, routine,
                "an operand is on a GPU, but CUDA had not been started at this grid's first product; start it "
                "sooner, or set " FORWARD_BELOW "=0");
    return 0;
}

static void open_context(grid_state *state, const char *routine) {
    /* The context must be the one that was priced, although some ranks may see a GPU. */
    int is_priced_on_cpu = state->can_forward && !state->has_threshold && !gpus_of_grid(state).share;
    if (distgemm_private_call("open_grid", "(KiiK)", ADDRESS(&state->grid), is_priced_on_cpu,
                              distgemm_private_current_device(), ADDRESS(&state->backend)))
        end_job(state->context, routine, distgemm_last_error());
}

static void log_route(const grid_state *state, const char *routine, const char *trans, const product *p, route taken) {
    const char *backend = state->backend == DISTGEMM_BACKEND_CUDA ? "the cuda back end" : "the cpu back end";
    char costs[128];
    snprintf(costs, sizeof costs, "priced at %.3g s in ScaLAPACK, and %.3g s in distgemm with its start",
             taken.scalapack_seconds, taken.distgemm_seconds);
    fprintf(stderr, "distgemm: %s %s, %d x %d x %d on a %d x %d grid, by %s: %s\n", routine, trans, p->m, p->n, p->k,
            p->grid.rows, p->grid.columns, taken.is_forwarded ? "ScaLAPACK" : backend,
            taken.reason ? taken.reason : costs);
}

static char upper(const char *letter) { return (char)toupper((unsigned char)*letter); }

/* Comes before any other use of ScaLAPACK. */
static void require_scalapack(const pblas_routine *routine) {
    pthread_once(&once, find_scalapack);
    if (scalapack) return;
    announce_end(routine->name, "no ScaLAPACK is loaded; link one after libdistgemm_scalapack.so");
    exit(EXIT_FAILURE);
}

static submatrix submatrix_at(const int *i, const int *j, const int *descriptor) {
    submatrix x;
    PB_CargFtoC(*i, *j, descriptor, &x.row, &x.column, x.descriptor);
    return x;
}

/* Fills in the product's grid, and returns its context. */
static int find_grid(product *p) {
    Cblacs_gridinfo(p->a.descriptor[CONTEXT], &p->grid.rows, &p->grid.columns, &p->grid.row, &p->grid.column);
    return p->a.descriptor[CONTEXT];
}

/* Reports a bad argument, or multiplies, or else returns 1 to have the caller pass the call on to ScaLAPACK.
 * `letters` are TRANSA and TRANSB, and for a triangle its UPLO. */
static int multiply(const pblas_routine *routine, int info, const char *letters, product *p, const void *a,
                    const void *b, void *c, const void *alpha, const void *beta) {
    const char *name = routine->name;
    int context = p->a.descriptor[CONTEXT];
    if (info) PB_Cabort(context, name, info);
    if (info || !p->m || !p->n) return 0;

    blacs_get_(&context, &(int){GRID_COMMUNICATOR}, &p->grid.comm);
    grid_state *state = state_of_grid(context, &p->grid, can_forward, name);
    route taken = choose_route(state, routine, p, alpha);
    if (taken.is_forwarded && has_device_operand(state, name, a, b, c))
        taken = (route){.reason = "an operand is on a GPU"};
    if (!taken.is_forwarded && !state->backend) open_context(state, name);
    if (state->logs && !p->grid.row && !p->grid.column) log_route(state, name, letters, p, taken);

    if (taken.is_forwarded) return 1;
    if (distgemm_private_call("multiply_submatrices", "(ssK(KiKiKi)KK)", name, letters, ADDRESS(p), OPERAND(a),
                              OPERAND(b), OPERAND(c), ADDRESS(alpha), ADDRESS(beta)))
        end_job(context, name, distgemm_last_error());
    return 0;
}

static void gemm(const pblas_routine *routine, GEMM_PARAMETERS) {
    require_scalapack(routine);
    product p = {.m = *m, .n = *n, .k = *k};
    p.a = submatrix_at(ia, ja, desca), p.b = submatrix_at(ib, jb, descb), p.c = submatrix_at(ic, jc, descc);
    const char letters[] = {upper(transa), upper(transb), 0};
    int info = check_gemm(find_grid(&p), routine->name, letters, &p);
    if (multiply(routine, info, letters, &p, a, b, c, alpha, beta)) ((pgemm *)routine->scalapacks)(GEMM_ARGUMENTS);
}

/* A triangle of the product of A and its own transpose. */
static void update(const pblas_routine *routine, UPDATE_PARAMETERS) {
    require_scalapack(routine);
    product p = {.m = *n, .n = *n, .k = *k};
    p.a = p.b = submatrix_at(ia, ja, desca), p.c = submatrix_at(ic, jc, descc);
    const char flipped = routine->kind == HERK ? 'C' : 'T', is_plain = upper(trans) == 'N';
    const char letters[] = {is_plain ? 'N' : flipped, is_plain ? flipped : 'N', upper(uplo), 0};
    int info = check_update(find_grid(&p), routine, upper(uplo), upper(trans), &p);
    if (multiply(routine, info, letters, &p, a, a, c, alpha, beta))
        ((rank_k_update *)routine->scalapacks)(UPDATE_ARGUMENTS);
}

void psgemm_(GEMM_PARAMETERS) { gemm(&routines[PSGEMM], GEMM_ARGUMENTS); }
void pdgemm_(GEMM_PARAMETERS) { gemm(&routines[PDGEMM], GEMM_ARGUMENTS); }
void pcgemm_(GEMM_PARAMETERS) { gemm(&routines[PCGEMM], GEMM_ARGUMENTS); }
void pzgemm_(GEMM_PARAMETERS) { gemm(&routines[PZGEMM], GEMM_ARGUMENTS); }
void pssyrk_(UPDATE_PARAMETERS) { update(&routines[PSSYRK], UPDATE_ARGUMENTS); }
void pdsyrk_(UPDATE_PARAMETERS) { update(&routines[PDSYRK], UPDATE_ARGUMENTS); }
void pcsyrk_(UPDATE_PARAMETERS) { update(&routines[PCSYRK], UPDATE_ARGUMENTS); }
void pzsyrk_(UPDATE_PARAMETERS) { update(&routines[PZSYRK], UPDATE_ARGUMENTS); }
void pcherk_(UPDATE_PARAMETERS) { update(&routines[PCHERK], UPDATE_ARGUMENTS); }
void pzherk_(UPDATE_PARAMETERS) { update(&routines[PZHERK], UPDATE_ARGUMENTS); }
