"""Whole programs, whose shapes change. Nothing is planned, and the time includes the first call of each shape."""

import time

import numpy as np
import torch
from nvmath.bindings import cublasLt as lt

import distgemm as dg
from benchmarks import gpu, sweep
from benchmarks.harness import Row, race, wall_seconds
from benchmarks.shapes import buffer_lengths

_HEURISTICS_KEPT = 8192  # cuBLASLt's default


def _forget_shapes():
    """Empties cuBLASLt's cache of heuristics, which PyTorch shares, so that neither side profits from the other."""
    lt.heuristics_cache_set_capacity(0)
    lt.heuristics_cache_set_capacity(_HEURISTICS_KEPT)


def _race_programs(ours, theirs, reset=lambda: None, rounds=5):
    """The wall times of two programs. Ours gets a new context each time, whose caches are empty."""

    def measure(program):
        with dg.Context() as context:
            reset()
            _forget_shapes()
            torch.cuda.synchronize()
            return wall_seconds(lambda: (program(context), torch.cuda.synchronize()))

    contenders = {"distgemm": ours, "PyTorch": lambda context: theirs()}
    race(contenders, measure, 1)  # loads the libraries' kernels
    times = race(contenders, measure, rounds)
    return times["distgemm"], "PyTorch", times["PyTorch"]


def new_shape():
    a, b, d = (gpu.random((1024, 1024), torch.float64) for _ in range(3))
    shapes = iter(np.random.default_rng(0).integers(64, 512, (10**4, 3)).tolist())
    options = gpu.queued()

    def host_seconds(call):
        operands = [(a[:m, :k], b[:k, :n], d[:m, :n]) for (m, n, k), _ in zip(shapes, range(100))]
        torch.cuda.synchronize()
        start = time.perf_counter()
        for x, y, z in operands:
            call(x, y, z)
        seconds = (time.perf_counter() - start) / len(operands)
        gpu.check(z, x, y)
        return seconds

    contenders = {
        "distgemm": lambda x, y, z: dg.matmul(x, y, out=z, options=options),
        "PyTorch": lambda x, y, z: torch.matmul(x, y, out=z),
    }
    times = race(contenders, host_seconds, 15)
    yield Row(
        "new-shape", "float64, host time of an unseen shape", times["distgemm"], "PyTorch", times["PyTorch"], 1 / 3
    )


def trailing(n=16384, block=128):
    start = gpu.random((n, n), torch.float64) / n
    matrix, options = start.clone(), gpu.queued()

    def updates():
        for edge in range(block, n, block):
            panel = slice(edge - block, edge)
            yield matrix[edge:, panel], matrix[panel, edge:], matrix[edge:, edge:]

    def ours(context):
        for lower, upper, rest in updates():
            dg.matmul(lower, upper, c=rest, out=rest, alpha=-1, beta=1, options=options, comm=context)

    def theirs():
        for lower, upper, rest in updates():
            rest.addmm_(lower, upper, alpha=-1)

    times = _race_programs(ours, theirs, lambda: matrix.copy_(start), rounds=3)
    results = []
    for program in (lambda: ours(None), theirs):
        matrix.copy_(start)
        program()
        results.append(matrix - start)
    assert torch.linalg.norm(results[0] - results[1]) <= 1e-10 * torch.linalg.norm(results[1])
    yield Row("trailing", f"float64, the updates of a blocked LU, n = {n:,}, block {block}", *times, 0.9)


def basis(rows=10**6, width=4, columns=400):
    v = gpu.random((columns, rows), torch.float64).T / rows**0.5  # a basis grows by contiguous columns
    start = gpu.random((width, rows), torch.float64).T
    w, options = start.clone(), gpu.queued()

    def ours(context):
        for count in range(width, columns + 1, width):
            overlaps = dg.matmul(v[:, :count].T, w, options=options, comm=context)
            dg.matmul(v[:, :count], overlaps, c=w, out=w, alpha=-1, beta=1, options=options, comm=context)

    def theirs():
        for count in range(width, columns + 1, width):
            w.addmm_(v[:, :count], v[:, :count].T @ w, alpha=-1)

    times = _race_programs(ours, theirs, lambda: w.copy_(start), rounds=3)
    results = []
    for program in (lambda: ours(None), theirs):
        w.copy_(start)
        program()
        results.append(w - start)
    assert torch.linalg.norm(results[0] - results[1]) <= 1e-10 * torch.linalg.norm(results[1])
    problem = f"float64 VᴴW and W − V·S, {rows:,} rows, V growing by {width} columns to {columns}"
    yield Row("basis", problem, *times, 1)


def tokens(calls=200, size=4096):
    x, weights = (gpu.random((size, size), torch.bfloat16) for _ in range(2))
    counts, options, last = np.random.default_rng(0).integers(1, size + 1, calls).tolist(), gpu.queued(), []

    def ours(context):
        for count in counts:
            last[:] = [dg.matmul(x[:count], weights, options=options, comm=context)]

    def theirs():
        for count in counts:
            x[:count] @ weights

    times = _race_programs(ours, theirs)
    gpu.check(last[0], x[: counts[-1]], weights)
    yield Row("tokens", f"bfloat16, k = n = {size:,}, {calls} calls with a random m", *times, 0.8)


def host_small():
    random = np.random.default_rng(0)
    for size in (16, 32, 64, 128, 256, 512, 1024):
        a, b = random.standard_normal((2, size, size))
        np.testing.assert_allclose(dg.matmul(a, b), a @ b, atol=1e-11)
        contenders = {"distgemm": lambda a=a, b=b: dg.matmul(a, b), "NumPy": lambda a=a, b=b: a @ b}
        times = race(contenders, wall_seconds, 101 if size < 512 else 31)
        goal = times["NumPy"] / (times["NumPy"] + 50e-6)
        yield Row("host-small", f"float64 {size}³, NumPy in and out", times["distgemm"], "NumPy", times["NumPy"], goal)


def graph(count=100, size=64):
    a, b = (gpu.random((count, size, size), torch.float32) for _ in range(2))
    d = gpu.poisoned((count, size, size), torch.float32)
    with dg.plan(a[0], b[0], out=d[0], options=gpu.queued()) as plan:
        graphs = {}
        for name, product in (("PyTorch", torch.matmul), ("distgemm", plan)):
            product(a[0], b[0], out=d[0])
            torch.cuda.synchronize()
            with torch.cuda.graph(graphs.setdefault(name, torch.cuda.CUDAGraph())):
                for x, y, z in zip(a, b, d):
                    product(x, y, out=z)
        graphs["distgemm"].replay()
        gpu.check(d, a, b)
        times = gpu.race_on_device({name: each.replay for name, each in graphs.items()})
    problem = f"float32, {count} planned {size}³ products, replayed"
    yield Row("graph", problem, times["distgemm"], "PyTorch's graph", times["PyTorch"], 0.95)


def _as_tensors(desc, buffers):
    """A, B and C of a descriptor as strided tensors."""
    extents = (desc.m, desc.k, desc.trans_a), (desc.k, desc.n, desc.trans_b), (desc.m, desc.n, "N")
    for name, buffer, (rows, columns, op) in zip("abc", buffers, extents):
        ld, offset, stride = (getattr(desc, field.format(name)) for field in ("ld{}", "{}_offset", "{}_stride"))
        strides = (ld, 1) if (desc.order == "row") == (op == "N") else (1, ld)
        tensor = buffer.as_strided((desc.batch_count, rows, columns), (stride, *strides), offset)
        yield tensor.conj() if op == "C" else tensor


def _called_once(seeds):
    """For each of the sweep's problems, the time of one blocking call by each side."""
    for seed in seeds:
        desc, dtype = sweep.problem(seed)
        a, b, d = _as_tensors(desc, [gpu.random((length,), dtype) for length in buffer_lengths(desc)])
        calls = {"PyTorch": torch.matmul, "distgemm": dg.matmul}
        times = {}
        for name in sorted(calls, reverse=bool(seed % 2)):
            d.fill_(float("nan"))
            _forget_shapes()
            torch.cuda.synchronize()
            start = time.perf_counter()
            calls[name](a, b, out=d)
            torch.cuda.synchronize()
            times[name] = time.perf_counter() - start
            if name == "distgemm":
                gpu.check(d, a, b)
        yield sweep.label(desc, dtype), times


def called_once():
    for _ in _called_once(range(sweep.PROBLEMS, 2 * sweep.PROBLEMS)):
        pass  # other shapes, which load both sides' kernels
    for label, times in _called_once(range(sweep.PROBLEMS)):
        if times["PyTorch"] > 100e-6:
            yield Row("called-once", label, times["distgemm"], "PyTorch", times["PyTorch"], 0.9)


ROWS = {
    "new-shape": new_shape,
    "trailing": trailing,
    "basis": basis,
    "tokens": tokens,
    "host-small": host_small,
    "graph": graph,
    "called-once": called_once,
}
