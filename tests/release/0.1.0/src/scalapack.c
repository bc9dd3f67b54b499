/* PBLAS's P?GEMM. The grids, the checks of arguments and the reports of errors are the host's own ScaLAPACK's. */
#include <ctype.h>
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdlib.h>

#include "private.h"

/* Bound on first use, so that the library can be preloaded into processes that have no ScaLAPACK. */
void Cblacs_gridinfo(int context, int *rows, int *columns, int *row, int *column);
void Cblacs_abort(int context, int status);
void blacs_get_(const int *context, const int *what, int *value);
void PB_CargFtoC(int i, int j, const int *given, int *row, int *column, int *descriptor);
void PB_Cchkmat(int context, const char *routine, const char *name, int rows, int rows_place, int columns,
                int columns_place, int row, int column, const int *descriptor, int descriptor_place, int *info);
void PB_Cwarn(int context, int line, const char *routine, const char *format, ...);
void PB_Cabort(int context, const char *routine, int info);

enum { CONTEXT = 1, DESCRIPTOR_LENGTH = 11, GRID_COMMUNICATOR = 10 };
/* Places in P?GEMM's list of arguments, by which PBLAS names a bad one. */
enum { AT_TRANSA = 1, AT_TRANSB, AT_M, AT_N, AT_K, AT_DESCA = 10, AT_DESCB = 14, AT_DESCC = 19 };

#define PARAMETERS \
    const char *transa, const char *transb, const int *m, const int *n, const int *k, const void *alpha, \
        const void *a, const int *ia, const int *ja, const int *desca, const void *b, const int *ib, const int *jb, \
        const int *descb, const void *beta, void *c, const int *ic, const int *jc, const int *descc
#define ARGUMENTS transa, transb, m, n, k, alpha, a, ia, ja, desca, b, ib, jb, descb, beta, c, ic, jc, descc
typedef void pgemm(PARAMETERS);

/* pblas.py reads these two, as ints in this order. */
typedef struct {
    int row, column, descriptor[DESCRIPTOR_LENGTH];
} submatrix;

typedef struct {
    int comm, grid[2], place[2], m, n, k;
    submatrix a, b, c;
} product;

static void *scalapack;
static pthread_once_t once = PTHREAD_ONCE_INIT;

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
        } else if (handle) {
            dlclose(handle);
        }
    }
}

static void end_job(int context, const char *routine, const char *message) {
    announce_end(routine, message);
    if (scalapack) Cblacs_abort(context, EXIT_FAILURE);
    exit(EXIT_FAILURE);
}

static void check_factor(int context, const char *routine, const char *name, int trans, const int extents[2],
                         const int places[2], const submatrix *x, int descriptor_place, int *info) {
    int rows = trans != 'N', columns = !rows;
    PB_Cchkmat(context, routine, name, extents[rows], places[rows], extents[columns], places[columns], x->row,
               x->column, x->descriptor, descriptor_place, info);
}

/* PBLAS's INFO: 0, or minus the place of the first bad argument. */
static int check(int context, const char *routine, const char trans[2], const product *p) {
    int info = 0;
    if (p->grid[0] == -1) return -(100 * AT_DESCA + CONTEXT + 1);
    for (int side = 0; side < 2 && !info; side++) {
        if (!memchr("NTC", trans[side], 3)) {
            PB_Cwarn(context, -1, routine, "Illegal TRANS%c = %c\n", "AB"[side], trans[side]);
            info = -(AT_TRANSA + side);
        }
    }
    check_factor(context, routine, "A", trans[0], (int[]){p->m, p->k}, (int[]){AT_M, AT_K}, &p->a, AT_DESCA, &info);
    check_factor(context, routine, "B", trans[1], (int[]){p->k, p->n}, (int[]){AT_K, AT_N}, &p->b, AT_DESCB, &info);
    check_factor(context, routine, "C", 'N', (int[]){p->m, p->n}, (int[]){AT_M, AT_N}, &p->c, AT_DESCC, &info);
    return info;
}

static void multiply(const char *routine, const char *symbol, pgemm *own, PARAMETERS) {
    pthread_once(&once, find_scalapack);
    if (!scalapack) end_job(0, routine, "no ScaLAPACK is loaded; link one after libdistgemm_scalapack.so");

    product p = {.m = *m, .n = *n, .k = *k};
    PB_CargFtoC(*ia, *ja, desca, &p.a.row, &p.a.column, p.a.descriptor);
    PB_CargFtoC(*ib, *jb, descb, &p.b.row, &p.b.column, p.b.descriptor);
    PB_CargFtoC(*ic, *jc, descc, &p.c.row, &p.c.column, p.c.descriptor);
    const char trans[] = {(char)toupper((unsigned char)*transa), (char)toupper((unsigned char)*transb), 0};
    int context = p.a.descriptor[CONTEXT];
    Cblacs_gridinfo(context, &p.grid[0], &p.grid[1], &p.place[0], &p.place[1]);
    int info = check(context, routine, trans, &p);
    if (info) {
        PB_Cabort(context, routine, info);
        return;
    }
    if (!p.m || !p.n) return;

    int forwards = 0;
    blacs_get_(&context, &(int){GRID_COMMUNICATOR}, &p.comm);
    if (distgemm_private_call("pgemm", "(ssK(KiKiKi)KKiK)", routine, trans, ADDRESS(&p), OPERAND(a), OPERAND(b),
                              OPERAND(c), ADDRESS(alpha), ADDRESS(beta), distgemm_private_current_device(),
                              ADDRESS(&forwards)))
        end_job(context, routine, distgemm_last_error());
    if (forwards) {
        pgemm *theirs = (pgemm *)dlsym(scalapack, symbol);
        if (!theirs || theirs == own)
            end_job(context, routine, "DISTGEMM_SCALAPACK_FORWARD_BELOW needs a shared ScaLAPACK library; unset it");
        theirs(ARGUMENTS);
    }
}

void psgemm_(PARAMETERS) { multiply("PSGEMM", __func__, psgemm_, ARGUMENTS); }
void pdgemm_(PARAMETERS) { multiply("PDGEMM", __func__, pdgemm_, ARGUMENTS); }
void pcgemm_(PARAMETERS) { multiply("PCGEMM", __func__, pcgemm_, ARGUMENTS); }
void pzgemm_(PARAMETERS) { multiply("PZGEMM", __func__, pzgemm_, ARGUMENTS); }
