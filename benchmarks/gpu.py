"""Random data, timing, verification and direct cuBLAS calls on the GPU. PyTorch holds the arrays."""

import cupy
import numpy as np
import torch
from nvmath.bindings import cublas
from nvmath.bindings import cublasLt as lt

import distgemm as dg
from benchmarks.harness import race

BLAS_TYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_DATA_TYPES = {
    torch.float32: 0,
    torch.float64: 1,
    torch.float16: 2,
    torch.int8: 3,
    torch.complex64: 4,
    torch.complex128: 5,
    torch.int32: 10,
    torch.bfloat16: 14,
    torch.float8_e4m3fn: 28,
}


def queued(**options):
    """Options under which a call returns at once, as the peers' calls do."""
    return dg.MatmulOptions(blocking=False, **options)


def blocking(call):
    """A peer's call that returns with its result, as distgemm's do by default."""
    return lambda: (call(), cupy.cuda.runtime.streamSynchronize(0))


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def random(shape, dtype):
    if dtype == torch.int8:
        return torch.randint(-128, 128, shape, dtype=dtype, device="cuda")
    return torch.randn(shape, dtype=dtype if dtype.itemsize > 1 else torch.float16, device="cuda").to(dtype)


def poisoned(shape, dtype):
    return torch.full(shape, -(2**31) if dtype == torch.int32 else float("nan"), dtype=dtype, device="cuda")


def flops(dtype, *extents):
    return (8 if dtype.is_complex else 2) * float(np.prod(extents, dtype=float))


def device_seconds(call, repeats):
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    call()  # keeps the GPU busy while the first timed call is queued
    start.record()
    for _ in range(repeats):
        call()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3 / repeats


def race_on_device(contenders, rounds=9, seconds_a_turn=0.01):
    repeats = {call: max(1, min(200, int(seconds_a_turn / device_seconds(call, 1)))) for call in contenders.values()}
    return race(contenders, lambda call: device_seconds(call, repeats[call]), rounds)


def widened(tensor):
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def check(d, a, b, tolerance=None):
    """D·x against A·(B·x) in float64. Returns the relative error."""
    x = torch.randn(d.shape[-1], dtype=widened(d[..., :0]).dtype, device="cuda")

    def times(matrix, vector):
        return (widened(matrix) * vector[..., None, :]).sum(-1)

    due = times(a, times(b, x))
    # D's norm is what D·x has on average. That of D·x itself may be far smaller by chance, if D has rank 1.
    error = float(torch.linalg.vector_norm(times(d, x) - due) / torch.linalg.vector_norm(widened(d)))
    if tolerance is None:
        summed = torch.finfo(torch.float64 if d.dtype in (torch.float64, torch.complex128) else torch.float32).eps
        tolerance = 4 * (2 + a.shape[-1] ** 0.5) * summed + (
            0 if d.dtype == torch.int32 else 2 * torch.finfo(d.dtype).eps
        )
    assert error <= tolerance, f"wrong result: relative error {error:.2e}, tolerance {tolerance:.2e}"
    return error


def usual_peers(a, b, d):
    """PyTorch's and CuPy's own products of the same arrays."""
    peers = {"PyTorch": lambda: torch.matmul(a, b, out=d)}
    if a.dtype != torch.bfloat16 and not (a.is_conj() or b.is_conj()):
        x, y, z = map(cupy.from_dlpack, (a, b, d))
        peers["CuPy"] = lambda: cupy.matmul(x, y, out=z)
    return peers


def _scalars(dtype):
    wide = {
        torch.float64: np.float64,
        torch.complex64: np.complex64,
        torch.complex128: np.complex128,
        torch.int8: np.int32,
    }
    return np.array([1, 0], wide.get(dtype, np.float32))


def _compute_type(dtype):
    return 70 if dtype in (torch.float64, torch.complex128) else 72 if dtype == torch.int8 else 68


def strided_batched(desc, a, b, c):
    """cublasGemmStridedBatchedEx for a GemmDesc with all its fields set, on PyTorch's handle."""
    handle, scalars, kind = torch.cuda.current_blas_handle(), _scalars(a.dtype), _DATA_TYPES[a.dtype]
    sides = [
        ("NTC".index(op), extent, (array.data_ptr() + offset * array.itemsize, kind, ld, stride))
        for op, extent, array, offset, ld, stride in (
            (desc.trans_a, desc.m, a, desc.a_offset, desc.lda, desc.a_stride),
            (desc.trans_b, desc.n, b, desc.b_offset, desc.ldb, desc.b_stride),
        )
    ]
    (op_x, rows, x), (op_y, columns, y) = sides[:: 1 if desc.order == "col" else -1]
    z = c.data_ptr() + desc.c_offset * c.itemsize, kind, desc.ldc, desc.c_stride
    tail = desc.batch_count, _compute_type(a.dtype), -1
    return lambda: cublas.gemm_strided_batched_ex(
        handle, op_x, op_y, rows, columns, desc.k, scalars.ctypes.data, *x, *y, scalars[1:].ctypes.data, *z, *tail
    )


def rank_k_update(a, d):
    """cuBLAS's SYRK or HERK, for one triangle of the Gram matrix of a dense float64 or complex128 matrix."""
    handle, scalars, (k, n) = torch.cuda.current_blas_handle(), np.array([1.0, 0.0]), a.shape
    update = cublas.zherk if a.is_complex() else cublas.dsyrk
    return lambda: update(
        handle, 0, 0, n, k, scalars.ctypes.data, a.data_ptr(), n, scalars[1:].ctypes.data, d.data_ptr(), n
    )


def direct_lt(a, b_transposed, d, tf32=False, gelu_bias=None):
    """cuBLASLt's first choice for D = A·B with k contiguous in both."""
    (m, k), n, scalars = a.shape, d.shape[1], _scalars(a.dtype)
    handle, workspace = lt.create(), torch.empty(32 << 20, dtype=torch.uint8, device="cuda")
    operation = lt.matmul_desc_create(77 if tf32 else _compute_type(a.dtype), 10 if a.dtype == torch.int8 else 0)
    settings = {lt.MatmulDescAttribute.TRANSA: np.int32(1)}
    if gelu_bias is not None:
        settings[lt.MatmulDescAttribute.EPILOGUE] = np.uint32(lt.Epilogue.GELU_BIAS)
        settings[lt.MatmulDescAttribute.BIAS_POINTER] = np.uint64(gelu_bias.data_ptr())
    for attribute, value in settings.items():
        word = np.array(value)
        lt.matmul_desc_set_attribute(operation, attribute, word.ctypes.data, word.nbytes)
    x, y, z = (
        lt.matrix_layout_create(_DATA_TYPES[array.dtype], rows, columns, rows)
        for array, rows, columns in ((b_transposed, k, n), (a, k, m), (d, n, m))
    )
    preference, size = lt.matmul_preference_create(), np.array(len(workspace), np.uint64)
    lt.matmul_preference_set_attribute(
        preference, lt.MatmulPreferenceAttribute.MAX_WORKSPACE_BYTES, size.ctypes.data, 8
    )
    best, count = np.zeros(1, lt.matmul_heuristic_result_dtype), np.zeros(1, np.int32)
    lt.matmul_algo_get_heuristic(handle, operation, x, y, z, z, preference, 1, best.ctypes.data, count.ctypes.data)

    def call():
        operands = (
            b_transposed.data_ptr(),
            x,
            a.data_ptr(),
            y,
            scalars[1:].ctypes.data,
            d.data_ptr(),
            z,
            d.data_ptr(),
            z,
        )
        lt.matmul(
            handle, operation, scalars.ctypes.data, *operands, best.ctypes.data, workspace.data_ptr(), len(workspace), 0
        )

    return call
