/* Makes the drop-in see what a static link leaves: ScaLAPACK's tools in the executable, with no P?GEMM beside them. */
#define _GNU_SOURCE
#include <dlfcn.h>

void PB_Cchkmat(int context, const char *routine, const char *name, int rows, int rows_place, int columns,
                int columns_place, int row, int column, const int *descriptor, int descriptor_place, int *info) {
    __typeof__(PB_Cchkmat) *check = dlsym(RTLD_NEXT, "PB_Cchkmat");
    check(context, routine, name, rows, rows_place, columns, columns_place, row, column, descriptor, descriptor_place,
          info);
}
