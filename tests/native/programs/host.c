/* A host with habits of its own, all of which the library must leave as they are. */
#define _GNU_SOURCE
#include <distgemm.h>
#include <fenv.h>
#include <locale.h>
#include <math.h>
#include <mpi.h>
#include <pthread.h>
#include <signal.h>

#include "expect.h"

enum { THREADS = 4, TRAPS = FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW };
static distgemm_context alone;

static void on_signal(int number) { (void)number; }

static void handlers(void (*found[32])(int)) {
    for (int number = 1; number < 32; number++) {
        struct sigaction action;
        sigaction(number, NULL, &action);
        found[number] = action.sa_handler;
    }
}

static void multiply(distgemm_context context, double x) {
    double a[] = {x, 2, 3, 4}, b[] = {5, 6, 7, 8}, c[] = {-1, -1, -1, -1};
    distgemm_desc desc = distgemm_desc_init(DISTGEMM_FLOAT64, 2, 2, 2);
    SUCCEEDS(distgemm_gemm(context, &desc, a, b, c, NULL, NULL));
    EXPECT(c[0] == 5 * x + 14 && c[1] == 6 * x + 16 && c[2] == 43 && c[3] == 50);
}

/* All threads make the first call at once, and each has its own message. */
static void *start(void *number) {
    distgemm_context own, stale = {1000 + (intptr_t)number};
    char words[32];
    SUCCEEDS(distgemm_context_create(DISTGEMM_NO_COMM, NULL, &own));
    EXPECT(distgemm_synchronize(stale) == DISTGEMM_ERROR_ARGUMENT);
    for (int i = 0; i < 20; i++) multiply(i % 2 && alone.id ? alone : own, (double)(intptr_t)number + i);
    sprintf(words, "id %d", (int)stale.id);
    EXPECT(strstr(distgemm_last_error(), words));
    SUCCEEDS(distgemm_context_destroy(&own));
    return NULL;
}

static void run_threads(void) {
    pthread_t threads[THREADS];
    for (intptr_t i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, start, (void *)i);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

static void before_mpi(void) {
    void (*before[32])(int) = {0}, (*after[32])(int) = {0};
    distgemm_context context;
    signal(SIGINT, SIG_DFL), signal(SIGPIPE, SIG_DFL), signal(SIGUSR1, on_signal);
    handlers(before);
    feenableexcept(TRAPS);
    int traps = fegetexcept(), is_started;

    run_threads(); /* the thread that started Python is gone after this */
    SUCCEEDS(distgemm_context_create(DISTGEMM_NO_COMM, NULL, &alone));
    run_threads();
    double huge = 1e300, result;
    distgemm_desc desc = distgemm_desc_init(DISTGEMM_FLOAT64, 1, 1, 1);
    SUCCEEDS(distgemm_gemm(alone, &desc, &huge, &huge, &result, NULL, NULL));
    FAILS(distgemm_context_create(0, NULL, &context), ARGUMENT, "MPI is not running");

    EXPECT(fegetexcept() == traps && !fetestexcept(FE_OVERFLOW));
    fedisableexcept(TRAPS);
    handlers(after);
    MPI_Initialized(&is_started);
    EXPECT(isinf(result) && !is_started && !memcmp(before, after, sizeof before));
    EXPECT(!strcmp(setlocale(LC_ALL, NULL), "C"));
}

static void expect_fatal_errors(MPI_Comm comm) {
    MPI_Errhandler handler;
    MPI_Comm_get_errhandler(comm, &handler);
    EXPECT(handler == MPI_ERRORS_ARE_FATAL);
}

int main(void) {
    before_mpi();
    MPI_Init(NULL, NULL);
    MPI_Comm copy;
    MPI_Comm_dup(MPI_COMM_WORLD, &copy);
    distgemm_context closed, forgotten, stale;
    SUCCEEDS(distgemm_context_create(MPI_Comm_c2f(MPI_COMM_WORLD), NULL, &closed));
    SUCCEEDS(distgemm_context_create(MPI_Comm_c2f(copy), NULL, &forgotten));
    MPI_Comm_free(&copy);
    FAILS(distgemm_context_create(MPI_Comm_c2f(MPI_COMM_NULL), NULL, &stale), ARGUMENT, "intracommunicator");
    FAILS(distgemm_context_create(123456, NULL, &stale), ARGUMENT, "comm is 123456");
    multiply(closed, 1), multiply(forgotten, 2);

    stale = closed;
    SUCCEEDS(distgemm_context_destroy(&closed));
    SUCCEEDS(distgemm_context_destroy(&closed));
    FAILS(distgemm_synchronize(stale), ARGUMENT, "has been destroyed");
    expect_fatal_errors(MPI_COMM_WORLD), expect_fatal_errors(MPI_COMM_SELF);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();

    FAILS(distgemm_synchronize(forgotten), ARGUMENT, "closed");
    SUCCEEDS(distgemm_context_destroy(&forgotten));
    multiply(alone, 3);
    puts("done");
    return 0;
}
