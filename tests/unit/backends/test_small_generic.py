"""The indexing of small_generic.cu, compiled for the host with one thread to a block. This says nothing about a GPU."""

import ctypes

import numpy as np
import pytest
from support.host_cuda import host_library
from support.local_products import LocalProduct, random_view, small_integers
from support.scenarios import BF16

from distgemm.backends.cuda.kernels import small, small_generic
from distgemm.backends.cuda.kernels.operands import OPERANDS, Operands
from distgemm.backends.protocols import Frame
from distgemm.ir.operations import Multiply
from distgemm.layout.view import View
from distgemm.problem import elements as el
from distgemm.problem.precision import addend_type
from distgemm.problem.refs import Ref

SHARED_MEMORY = """
#define __shared__
#define __syncthreads()
#define __umulhi(x, y) (unsigned)((unsigned long long)(x) * (y) >> 32)
inline float fma(float x, float y, float z) { return fmaf(x, y, z); }
"""
GRID = """
Bytes<16> memory[4097];
extern "C" void run(const Arguments* args, unsigned blocks) {
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) small_generic(*args);
}
"""
TRAP_MISALIGNMENT = "-O1", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", "-fno-strict-aliasing"


@pytest.mark.parametrize(("dtype", "dest"), [(BF16, np.float32), (np.complex64,) * 2], ids=["bfloat16", "complex64"])
def test_products_in_any_layout(tmp_path, dtype, dest):
    text = small_generic.variant(el.element_type(dtype), el.element_type(dest)).source.text
    text = SHARED_MEMORY + text.replace(f"THREADS ({small.THREADS})", "THREADS 1") + GRID
    library = host_library(text, tmp_path / "kernel.so", *TRAP_MISALIGNMENT)
    shared = np.frombuffer((ctypes.c_uint8 * (16 * 4097)).in_dll(library, "memory"), np.uint8)
    alpha, beta = (2 - 1j, 3j) if dest is np.complex64 else (2, -3)
    for seed in range(80):
        random = np.random.default_rng(seed)
        m, n, k = random.choice([1, 2, 3, 4, 5, 8, 12, 17, 32], 3).tolist()
        batch = int(random.choice([1, 37, 1031 if m * n * k < 600 else 5]))
        product = LocalProduct(random, dtype, dest, (batch, m, n, k), small_integers(random))
        operation, expected = product.operation, product.expected(alpha, beta)
        described = small.describe(operation, dict.fromkeys("abcd", 16))
        _, group, shared_bytes, more_words = small_generic.design(described, batch)
        frame, words = Frame(), np.array([0] * (OPERANDS.size // 8) + [batch, *more_words], np.int64)
        frame.addresses = {name: buffer.ctypes.data for name, buffer in product.buffers.items()}
        frame.alpha, frame.beta = alpha, beta
        Operands.of(operation, is_transposed=False).setter(words)(frame)
        shared[:] = 0xFF
        library.run(ctypes.c_void_p(words.ctypes.data), -(-batch // group))
        np.testing.assert_array_equal(product.buffers["d"], expected, f"seed {seed}")
        assert (shared[shared_bytes:] == 0xFF).all()


@pytest.mark.parametrize("type_", [*el.BLAS_TYPES, el.FLOAT16], ids=str)
def test_every_shape_fits_the_shared_memory_of_the_oldest_card(type_):
    random, checked = np.random.default_rng(0), 0
    for m, n, k in np.exp(random.uniform(0, 6, (1200, 3))).astype(int).tolist():
        if ((m + 4) * (k + 4) + (k + 4) * (n + 4)) * type_.size + (m + 4) * (n + 4) * addend_type(
            type_
        ).size > 64 << 10:
            continue
        shapes = [(10**5, *shape) for shape in ((m, k), (k, n), (m, n))]
        views = [random_view(random, shape)[0] if checked % 4 == 0 else View.dense(shape) for shape in shapes]
        operation = Multiply(*(Ref(name, type_, view) for name, view in zip("abd", views)))
        assert small_generic.design(small.describe(operation, {}), 10**5).shared_bytes <= 64 << 10, (m, n, k)
        checked += 1
    assert checked > 200
