/* The settings and the hardware of a BLACS grid, agreed once among its ranks. */
#include <ctype.h>
#include <dlfcn.h>
#include <locale.h>
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <strings.h>

#include "pblas.h"
#include "private.h"

typedef void blacs_extremum(int context, const char *scope, const char *topology, int rows, int columns, double *values,
                            int ld, int *at_rows, int *at_columns, int at_ld, int to_row, int to_column);
blacs_extremum Cdgamn2d, Cdgamx2d; /* by absolute value */
void Cdgsum2d(int context, const char *scope, const char *topology, int rows, int columns, double *values, int ld,
              int to_row, int to_column);

/* An MPI_Comm is an int or a pointer, according to the MPI. Either travels in one register. */
typedef intptr_t mpi_comm;
typedef int copy_callback(mpi_comm comm, int key, void *extra, void *value, void *copy, int *is_copied);
typedef int delete_callback(mpi_comm comm, int key, void *value, void *extra);
int MPI_Comm_create_keyval(copy_callback *on_copy, delete_callback *on_delete, int *key, void *extra);
int MPI_Comm_get_attr(mpi_comm comm, int key, void *value, int *is_set);
int MPI_Comm_set_attr(mpi_comm comm, int key, void *value);

#define LOG "DISTGEMM_SCALAPACK_LOG"
#define UNUSED __attribute__((unused))

static mpi_comm (*comm_from_fortran)(int handle); /* NULL in an MPI whose C and Fortran handles are the same */
static int state_key;
static pthread_once_t once = PTHREAD_ONCE_INIT;

void end_job(int context, const char *routine, const char *message) {
    announce_end(routine, message);
    Cblacs_abort(context, EXIT_FAILURE);
    exit(EXIT_FAILURE);
}

/* `value` must not be negative. */
static double over_grid(const grid_state *state, blacs_extremum *extremum, double value) {
    extremum(state->context, "All", " ", 1, 1, &value, 1, NULL, NULL, -1, -1, -1);
    return value;
}

static double least(const grid_state *state, double value) { return over_grid(state, Cdgamn2d, value); }
static double most(const grid_state *state, double value) { return over_grid(state, Cdgamx2d, value); }
int on_any_rank(const grid_state *state, int condition) { return most(state, condition != 0) > 0; }

/* FNV-1a. */
static uint64_t hash(const void *data, size_t size) {
    uint64_t sum = 0xcbf29ce484222325;
    for (const unsigned char *byte = data; size--; byte++) sum = (sum ^ *byte) * 0x100000001b3;
    return sum;
}

static uint64_t hash_of_node(void) {
    char name[256] = {0};
    gethostname(name, sizeof name - 1);
    return hash(name, strlen(name));
}

/* How many ranks of the grid name the same resource, this one included. */
static int count_sharers(const grid_state *state, uint64_t resource) {
    const process_grid *grid = &state->grid;
    int ranks = grid->rows * grid->columns, sharers = 0;
    double mine = (double)(resource >> 12), *everyone = calloc(ranks, sizeof *everyone); /* 52 bits add exactly */
    if (!everyone) end_job(state->context, "PBLAS", "out of memory");
    everyone[grid->row * grid->columns + grid->column] = mine;
    Cdgsum2d(state->context, "All", " ", ranks, 1, everyone, ranks, -1, -1);
    for (int rank = 0; rank < ranks; rank++) sharers += everyone[rank] == mine;
    free(everyone);
    return sharers;
}

static const char *variable(const char *name) {
    const char *text = getenv(name);
    return text ? text : "";
}

/* The cores that ScaLAPACK's BLAS may use on this rank. */
static double count_cores(const grid_state *state) {
    cpu_set_t mask;
    CPU_ZERO(&mask);
    double cores = sched_getaffinity(0, sizeof mask, &mask) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&mask);
    cores /= count_sharers(state, hash_of_node() ^ hash(&mask, sizeof mask));
    int threads = atoi(variable("OMP_NUM_THREADS"));
    return fmax(1, threads > 0 ? fmin(cores, threads) : cores);
}

/* A number as Python spells it, whatever the host's locale, or -1. */
static double parse_number(const char *text) {
    char digits[64], *end;
    size_t length = 0;
    for (; *text && length < sizeof digits - 1; text++) {
        if (*text != '_') digits[length++] = *text;
    }
    digits[length] = 0;
    locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
    double number = strtod_l(digits, &end, plain);
    freelocale(plain);
    int is_number = end != digits && !isnan(number);
    while (isspace((unsigned char)*end)) end++;
    return is_number && !*end && !*text ? number : -1;
}

static void refuse_setting(const grid_state *state, const char *routine, const char *name, const char *remedy) {
    char message[512];
    snprintf(message, sizeof message, "%s is '%.100s'%s", name, variable(name), remedy);
    end_job(state->context, routine, message);
}

static void agree_on_settings(grid_state *state, const char *routine) {
    const char *log = variable(LOG), *threshold = variable(FORWARD_BELOW);
    state->logs = !strcmp(log, "1");
    if (*log && !state->logs && strcmp(log, "0")) refuse_setting(state, routine, LOG, "; use 0 or 1");

    state->has_threshold = *threshold != 0;
    state->threshold = state->has_threshold ? parse_number(threshold) : 0;
    if (state->threshold < 0) refuse_setting(state, routine, FORWARD_BELOW, "; give a value of m·n·k, such as 1e6");
    if (state->threshold > 0 && !state->can_forward)
        refuse_setting(state, routine, FORWARD_BELOW, ", which needs a shared ScaLAPACK library; unset it");

    /* A rank that forwards while another does not would wait for ever. */
    int is_partly_set = least(state, state->has_threshold) != most(state, state->has_threshold);
    if (is_partly_set || least(state, state->threshold) != most(state, state->threshold))
        refuse_setting(state, routine, FORWARD_BELOW,
                       " here, but the ranks disagree on " FORWARD_BELOW "; pass it to all, as mpirun's -x does");
}

static int skip_copy(UNUSED mpi_comm comm, UNUSED int key, UNUSED void *extra, UNUSED void *state, UNUSED void *copy,
                     int *is_copied) {
    *is_copied = 0;
    return 0;
}

static int free_state(UNUSED mpi_comm comm, UNUSED int key, void *state, UNUSED void *extra) {
    free(state);
    return 0;
}

static void create_key(void) {
    *(void **)&comm_from_fortran = dlsym(RTLD_DEFAULT, "MPI_Comm_f2c");
    MPI_Comm_create_keyval(skip_copy, free_state, &state_key, NULL);
}

/* BLACS gives a new grid the number of an old one, so the state is an attribute of the grid's communicator. */
grid_state *state_of_grid(int context, const process_grid *grid, int can_forward, const char *routine) {
    pthread_once(&once, create_key);
    mpi_comm comm = comm_from_fortran ? comm_from_fortran(grid->comm) : grid->comm;
    grid_state *state;
    int is_set = 0;
    MPI_Comm_get_attr(comm, state_key, &state, &is_set);
    if (is_set) return state;

    if (!(state = malloc(sizeof *state))) end_job(context, routine, "out of memory");
    *state = (grid_state){.context = context, .grid = *grid};
    state->can_forward = !on_any_rank(state, !can_forward);
    agree_on_settings(state, routine);
    state->cores = most(state, count_cores(state));
    state->uses_cuda = on_any_rank(state, distgemm_private_is_cuda_started());
    MPI_Comm_set_attr(comm, state_key, state);
    return state;
}

/* The GPUs that distgemm would choose among on this rank. */
static visible_gpus find_gpus(void) {
    if (!strcasecmp(variable("DISTGEMM_BACKEND"), "cpu")) return (visible_gpus){0};
    const char *list = variable("CUDA_VISIBLE_DEVICES");
    if (!*list || strcmp(list, variable("SLURM_JOB_GPUS"))) return distgemm_private_visible_gpus();

    /* mpirun may have copied this list from the job's first node. cluster/gpus.py mends it, which it can do only
     * before the driver starts. */
    visible_gpus granted = {.count = 1, .float64_slowdown = 2};
    for (; *list; list++) granted.count += *list == ',';
    uint64_t node = hash_of_node();
    memcpy(granted.first_uuid, &node, sizeof node);
    return granted;
}

gpu_resources gpus_of_grid(grid_state *state) {
    if (!state->has_found_gpus) {
        visible_gpus gpus = find_gpus();
        int sharers = count_sharers(state, hash(gpus.first_uuid, sizeof gpus.first_uuid));
        state->gpu.share = least(state, gpus.count ? 1 / ceil((double)sharers / gpus.count) : 0);
        state->gpu.double_speed = 1 / most(state, fmax(gpus.float64_slowdown, 1));
        state->has_found_gpus = 1;
    }
    return state->gpu;
}
