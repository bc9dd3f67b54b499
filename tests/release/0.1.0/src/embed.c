/* The way into Python. The interpreter is the host's if it has one; ours is never finalised. */
#include <Python.h>

#include <dlfcn.h>
#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <unistd.h>

#include "environment.h" /* PYTHON_EXECUTABLE and BOOTSTRAP, which build-c writes */
#include "private.h"

#define REBUILD "; run `python -m distgemm build-c` again, in an environment that this node can read"
#define PYTHON_SERIES Py_STRINGIFY(PY_MAJOR_VERSION) "." Py_STRINGIFY(PY_MINOR_VERSION) "."

static __thread char last_error[4096];
static char obstacle[1024]; /* why Python cannot be used, if so */
static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_key_t kept_state;
static int owns_python, keeps_states;
static PyObject *entry; /* guarded by the GIL */

const char *distgemm_last_error(void) { return last_error; }

static distgemm_status fail(distgemm_status status, const char *message) {
    snprintf(last_error, sizeof last_error, "%s", message);
    return status;
}

/* Making a thread state costs more than a small product, so each thread keeps its own until it ends. */
static void drop_state(void *state) {
    if (!obstacle[0] && PyGILState_GetThisThreadState() == state) {
        PyEval_RestoreThread(state);
        PyGILState_Release(PyGILState_UNLOCKED);
    }
}

static void keep_state(void) {
    if (keeps_states && !PyGILState_GetThisThreadState()) {
        PyGILState_Ensure();
        pthread_setspecific(kept_state, PyEval_SaveThread());
    }
}

static void note_finalised(void) { snprintf(obstacle, sizeof obstacle, "the host has finalised Python"); }

static PyStatus initialise(void) {
    /* An isolated interpreter ignores PYTHONHOME and PYTHONPATH, and leaves the locale, signals and stdio alone. */
    PyPreConfig early;
    PyPreConfig_InitIsolatedConfig(&early);
    early.utf8_mode = 1;
    PyStatus status = Py_PreInitialize(&early);
    if (PyStatus_Exception(status)) return status;

    PyConfig config;
    PyConfig_InitIsolatedConfig(&config);
    config.buffered_stdio = 0;
    status = PyConfig_SetBytesString(&config, &config.program_name, PYTHON_EXECUTABLE);
    if (!PyStatus_Exception(status)) status = Py_InitializeFromConfig(&config);
    PyConfig_Clear(&config);
    return status;
}

static void start(void) {
    if (Py_IsInitialized()) return;
    if (strncmp(Py_GetVersion(), PYTHON_SERIES, strlen(PYTHON_SERIES))) {
        snprintf(obstacle, sizeof obstacle, "the host is linked to Python %.6s, but libdistgemm to " PY_VERSION REBUILD,
                 Py_GetVersion());
        return;
    }
    if (access(PYTHON_EXECUTABLE, F_OK)) {
        snprintf(obstacle, sizeof obstacle, "libdistgemm was built for %s, which is missing" REBUILD,
                 PYTHON_EXECUTABLE);
        return;
    }
    /* Extension modules look for Python's symbols in the global scope, where a host's dlopen may not have put them. */
    Dl_info python;
    if (dladdr((void *)Py_IsInitialized, &python)) dlopen(python.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_GLOBAL);
    /* Made before Python's own key, so that its destructor runs while Python still knows the thread. */
    keeps_states = !pthread_key_create(&kept_state, drop_state);

    struct sigaction interrupt;
    sigaction(SIGINT, NULL, &interrupt);
    PyStatus status = initialise();
    if (PyStatus_Exception(status)) {
        snprintf(obstacle, sizeof obstacle, "%s does not start: %s" REBUILD, PYTHON_EXECUTABLE,
                 status.err_msg ? status.err_msg : "it gives no reason");
        return;
    }
    /* The first import of this module takes SIGINT, whatever the configuration says. */
    Py_DecRef(PyImport_ImportModule("_signal"));
    PyErr_Clear();
    sigaction(SIGINT, &interrupt, NULL);
    owns_python = 1;
    PyEval_SaveThread();
}

static PyObject *load_entry(void) {
    if (entry) return entry;
    PyObject *scope = Py_BuildValue("{sisO}", "owns_python", owns_python, "__builtins__", PyEval_GetBuiltins());
    PyObject *code = scope ? Py_CompileString(BOOTSTRAP, "<libdistgemm>", Py_file_input) : NULL;
    PyObject *done = code ? PyEval_EvalCode(code, scope, scope) : NULL;
    PyObject *module = done ? PyMapping_GetItemString(scope, "entry") : NULL;
    Py_DecRef(done);
    Py_DecRef(code);
    Py_DecRef(scope);
    /* The import lets go of the GIL, so another thread may have finished first. */
    if (module && !entry) {
        entry = module;
        Py_AtExit(note_finalised);
    }
    return module;
}

/* Takes the pending exception. PyErr_Print would end the process on a SystemExit. */
static distgemm_status report(PyObject *module) {
    int is_interrupt = PyErr_ExceptionMatches(PyExc_KeyboardInterrupt), status = DISTGEMM_ERROR_OTHER;
    PyObject *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    PyErr_NormalizeException(&kind, &error, &traceback);
    const char *message = "an error whose message cannot be read";
    PyObject *words = module ? PyObject_CallMethod(module, "failure", "(O)", error) : PyObject_Str(error);
    if (module) {
        if (words) PyArg_ParseTuple(words, "iy", &status, &message);
        fail(status, message);
    } else {
        const char *text = words ? PyUnicode_AsUTF8AndSize(words, NULL) : NULL;
        snprintf(last_error, sizeof last_error, "libdistgemm cannot load the distgemm package: %s" REBUILD,
                 text ? text : message);
        status = DISTGEMM_ERROR_ENVIRONMENT;
    }
    PyErr_Clear();
    Py_DecRef(words);
    Py_DecRef(kind);
    Py_DecRef(error);
    Py_DecRef(traceback);
    if (is_interrupt) PyErr_SetInterrupt(); /* it was meant for a host that runs Python */
    return status;
}

static distgemm_status call(const char *function, const char *format, va_list values) {
    pthread_once(&once, start);
    if (obstacle[0]) return fail(DISTGEMM_ERROR_ENVIRONMENT, obstacle);
    keep_state();
    PyGILState_STATE lock = PyGILState_Ensure();
    PyObject *module = load_entry();
    PyObject *callable = module ? PyObject_GetAttrString(module, function) : NULL;
    PyObject *arguments = callable ? Py_VaBuildValue(format, values) : NULL;
    PyObject *result = arguments ? PyObject_CallObject(callable, arguments) : NULL;
    distgemm_status status = result ? DISTGEMM_SUCCESS : report(module);
    Py_DecRef(result);
    Py_DecRef(arguments);
    Py_DecRef(callable);
    PyGILState_Release(lock);
    return status;
}

distgemm_status distgemm_private_call(const char *function, const char *format, ...) {
    /* Hosts trap floating-point exceptions or flush subnormals. NumPy raises the former and relies on the latter. */
    fenv_t hosts;
    fegetenv(&hosts);
    fesetenv(FE_DFL_ENV);
    va_list values;
    va_start(values, format);
    distgemm_status status = call(function, format, values);
    va_end(values);
    fesetenv(&hosts);
    return status;
}
