"""The kernel for a short k, compiled for the host, where a thread stands for each of a block's."""

import ctypes

import numpy as np
import pytest
from support.contractions import random_values
from support.host_cuda import host_library

from distgemm.backends.cuda.entries.shallow import design
from distgemm.backends.protocols import Frame
from distgemm.ir.operations import Multiply
from distgemm.layout.view import View
from distgemm.problem.elements import element_type
from distgemm.problem.refs import EpilogTerms, Ref

THREADED = """
#include <pthread.h>
#undef __launch_bounds__
#define __launch_bounds__(...)
#define __shared__
#define threadIdx own
static thread_local struct { unsigned x; } own;
static pthread_barrier_t barrier;
#define __syncthreads() pthread_barrier_wait(&barrier)
"""
LAUNCH = """
Bytes<16> memory[4096];
static const Arguments* given;
static void* run(void* number) { own.x = (long)number; shallow(*given); return 0; }
extern "C" void launch(const Arguments* arguments, int blocks) {
    pthread_t threads[THREADS];
    given = arguments;
    pthread_barrier_init(&barrier, 0, THREADS);
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        __builtin_memset(memory, 0xff, sizeof memory);
        for (long i = 0; i < THREADS; ++i) pthread_create(threads + i, 0, run, (void*)i);
        for (long i = 0; i < THREADS; ++i) pthread_join(threads[i], 0);
    }
}
"""


@pytest.mark.parametrize(("dtype", "k", "swapped"), [("float64", 32, False), ("complex128", 7, True)])
def test_interleaved_axes_and_ragged_edges(tmp_path, dtype, k, swapped):
    random, type_ = np.random.default_rng(0), element_type(dtype)
    # One factor is contiguous along k, and the other across it. The columns are those of B, or if swapped of A.
    x, y = random_values(random, (25, 1, 19, k), dtype), random_values(random, (1, 5, k, 15), dtype)
    d = random_values(random, (25, 5, 19, 15), dtype)
    due = 2 * (x.conj() @ y) - 3 * d
    arrays = {"x": np.broadcast_to(x, (25, 5, 19, k)), "y": np.broadcast_to(y, (25, 5, k, 15)), "d": d}
    refs = []
    for name, array in arrays.items():
        array = array.swapaxes(-1, -2) if swapped else array
        view = View(0, array.shape, tuple(stride // type_.size for stride in array.strides))
        refs.append(Ref(name, type_, view, conjugated=name == "x"))
    product = Multiply(*refs[:2][:: -1 if swapped else 1], refs[2], EpilogTerms(scaled=True, c=refs[2]))

    source, words, blocks, operands = design(product, sm_count=1)
    assert words[10] > 2  # tiles for each block, so that every buffer is used again
    frame = Frame()
    frame.alpha, frame.beta, frame.addresses = 2, -3, {name: array.ctypes.data for name, array in arrays.items()}
    operands.setter(words)(frame)
    library = host_library(THREADED + source.text + LAUNCH, tmp_path / "shallow.so", "-pthread", "-O1")
    library.launch(ctypes.c_void_p(words.buffer_info()[0]), blocks)
    np.testing.assert_array_equal(d, due)
