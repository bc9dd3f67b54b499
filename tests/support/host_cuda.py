"""CUDA sources compiled for the host, where their arithmetic and indexing can be tested without a GPU."""

import ctypes
import os
import shutil
import subprocess

import pytest

PRELUDE = """
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define asm(...) __builtin_trap()
#define __ffs __builtin_ffs
#define __ffsll __builtin_ffsll
#define __clzll(x) ((x) ? __builtin_clzll(x) : 64)
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, (double)(x))
#define __double2loint(x) (int)__double_as_longlong(x)
extern "C" {
double fma(double, double, double), fabs(double), fmax(double, double), fmin(double, double), floor(double);
double rint(double), trunc(double), sqrt(double), frexp(double, int*);
float fmaf(float, float, float), fabsf(float), fminf(float, float);
long long llrint(double);
}
int __float2int_rn(float);
template <class T> T min(T x, T y) { return x < y ? x : y; }
template <class T> T max(T x, T y) { return x < y ? y : x; }
template <class T> void atomicAdd(T* sum, T x) { *sum += x; }
template <class T> void atomicMax(T* most, T x) { *most = max(*most, x); }
static struct { unsigned x; } blockIdx, threadIdx, gridDim;
"""
GRID = """
extern "C" void run(const Arguments* args, unsigned blocks) {
    for (gridDim.x = blocks, blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
        for (threadIdx.x = 0; threadIdx.x < THREADS; ++threadIdx.x) KERNEL_NAME(*args);
}
"""


def host_library(text, path, *flags):
    if not shutil.which("g++"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs g++")
    command = ["g++", "-std=c++17", "-w", "-ffp-contract=off", *flags, "-shared", "-fPIC", "-xc++", "-", "-o", path]
    subprocess.run(command, input=PRELUDE + text, text=True, check=True)
    return ctypes.CDLL(path)


def independent_threads(folder):
    """A function that launches kernels whose threads never wait for each other, as a loop over the grid."""
    libraries = {}

    def run(source, words, blocks):
        if source not in libraries:
            text = source.text + GRID.replace("KERNEL_NAME", source.name)
            libraries[source] = host_library(text, folder / f"{len(libraries)}.so")
        libraries[source].run(ctypes.c_void_p(words.ctypes.data), blocks)

    return run
