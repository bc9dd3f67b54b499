"""Batches of unequal shapes, beside cuBLAS's grouped GEMM and PyTorch's."""

from itertools import cycle

import numpy as np
import torch
from nvmath.bindings import cublas

import distgemm as dg
from benchmarks import gpu
from benchmarks.harness import Row

# The number of products, the extents that they draw from, and the goal.
RAGGED = {
    "stacks": (200_000, (5, 13, 23), 7),
    "ragged-small": (100_000, range(1, 33), 8),
    "ragged-mid": (10_000, range(1, 129), 2),
    "ragged-large": (500, range(16, 513), 1.5),
}


def _cublas_grouped(m, n, k, buffers):
    """One call, with a group for each shape. Row-major products are column-major ones with A and B swapped."""
    shapes, group, counts = np.unique(np.array([n, m, k]), axis=1, return_inverse=True, return_counts=True)
    order, sizes = np.argsort(group.ravel(), kind="stable"), (m * k, k * n, m * n)
    a, b, c = (
        torch.from_numpy(buffer.data_ptr() + 8 * (size.cumsum() - size)[order]).cuda()
        for buffer, size in zip(buffers, sizes)
    )
    columns = [*(np.array(each, np.int32) for each in (*shapes, counts, 0 * counts)), 0.0 * counts, counts**0.0]
    handle = torch.cuda.current_blas_handle()

    def call():
        rows, across, depth, group_sizes, plain, zero, one = (each.ctypes.data for each in columns)
        operands = b.data_ptr(), rows, a.data_ptr(), depth, zero, c.data_ptr(), rows
        cublas.dgemm_grouped_batched(
            handle, plain, plain, rows, across, depth, one, *operands, len(counts), group_sizes
        )

    return call


def ragged(name):
    count, extents, target = RAGGED[name]
    m, n, k = np.random.default_rng(0).choice(extents, (3, count))
    a, b = (gpu.random((size,), torch.float64) for size in (m @ k, k @ n))
    c, theirs = (gpu.poisoned((m @ n,), torch.float64) for _ in range(2))
    with dg.plan_gemm(dg.GroupedDesc(m, n, k), a, b, c, options=gpu.queued()) as plan:
        contenders = {"distgemm": lambda: plan(a, b, c), "cuBLAS": _cublas_grouped(m, n, k, (a, b, theirs))}
        times = gpu.race_on_device(contenders)
    assert torch.allclose(c, theirs, rtol=0, atol=1e-11)
    sides = f"{extents[0]} to {extents[-1]}" if len(extents) > 3 else "{}, {} and {}".format(*extents)
    work = {"flops": 2.0 * (m * n) @ k, "nbytes": a.nbytes + b.nbytes + c.nbytes, "facts": {"type": "float64"}}
    problem = f"float64, {count:,} products, extents {sides}"
    yield Row(name, problem, times["distgemm"], "cuBLAS, grouped", times["cuBLAS"], target, **work)


def experts(groups=64, rows=32768, k=4096, n=2048):
    """No call is planned. Each side gets the sizes as it wants them: ours on the host, PyTorch's on the GPU."""
    random = np.random.default_rng(0)
    draws = [random.multinomial(rows, random.dirichlet(np.ones(groups))) for _ in range(50)]
    x, w = gpu.random((rows, k), torch.bfloat16), gpu.random((groups, k, n), torch.bfloat16)
    sizes, ends = cycle(draws), cycle([torch.tensor(each.cumsum(), dtype=torch.int32).cuda() for each in draws])
    options = gpu.queued()
    contenders = {
        "distgemm": lambda: dg.grouped_matmul(x, w, next(sizes), options=options),
        "PyTorch": lambda: torch._grouped_mm(x, w, offs=next(ends)),
    }
    d, last = contenders["distgemm"](), 0
    for weights, size in zip(w, draws[0].tolist()):
        if size:
            gpu.check(d[last : last + size], x[last : (last := last + size)], weights)
    times = gpu.race_on_device(contenders, 9, 0.05)
    problem = f"bfloat16, {groups} groups, {rows:,} rows, k = {k:,}, n = {n:,}, new sizes in each call"
    work = {"flops": 2.0 * rows * k * n, "facts": {"type": "bfloat16"}}
    yield Row("experts", problem, times["distgemm"], "`torch._grouped_mm`", times["PyTorch"], 0.9, **work)


ROWS = {**{name: lambda name=name: ragged(name) for name in RAGGED}, "experts": experts}
