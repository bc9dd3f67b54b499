"""Products of NumPy arrays on one GPU, with the copies included."""

from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import torch

import distgemm as dg
from benchmarks import gpu
from benchmarks.harness import Row, race, wall_seconds

LIMIT = 4 << 30


def random_on_host(shape, seed):
    array = np.empty(shape)
    parts = np.array_split(array.reshape(-1), 64)
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(
                lambda i: np.subtract(np.random.default_rng([seed, i]).random(out=parts[i]), 0.5, out=parts[i]),
                range(64),
            )
        )
    return array


def check(d, a, b):
    x = np.random.default_rng(0).standard_normal(d.shape[1])
    due = a @ (b @ x)
    error = float(np.linalg.norm(d @ x - due) / np.linalg.norm(due))
    assert error < 1e-12, f"wrong result: relative error {error:.2e}"
    return error


def host():
    n = 8192
    a, b, d = random_on_host((n, n), 1), random_on_host((n, n), 2), np.full((n, n), np.nan)
    with dg.plan(a, b, out=d) as plan:
        error = check(plan(a, b, out=d), a, b)
        contenders = {
            "distgemm": lambda: plan(a, b, out=d),
            "CuPy": lambda: (cupy.asarray(a) @ cupy.asarray(b)).get(out=d),
        }
        times = race(contenders, wall_seconds, 7)
    problem = "float64 8192³, NumPy in and out"
    yield Row(
        "host",
        problem,
        times["distgemm"],
        "CuPy with its copies",
        times["CuPy"],
        2.5,
        2.0 * n**3,
        facts={"error": error},
    )


def _streamed(m, n, k, peer=None):
    """Times of a product under the limit, and of `peer` in turns with it."""
    a, b, d = random_on_host((m, k), 1), random_on_host((k, n), 2), random_on_host((m, n), 3)
    with dg.Context(memory_limit=LIMIT) as context, dg.plan(a, b, out=d, comm=context) as plan:
        small = np.ones((8, 8))
        dg.matmul(small, small, comm=context)
        free = cupy.cuda.runtime.memGetInfo()[0]
        facts = {"error": check(plan(a, b, out=d), a, b), "device_bytes": free - cupy.cuda.runtime.memGetInfo()[0]}
        assert facts["device_bytes"] <= LIMIT
        facts["steps"] = plan.explain().split("\nsteps")[1].split("\n")[0].strip()
        return race({"distgemm": lambda: plan(a, b, out=d), **({"peer": peer} if peer else {})}, wall_seconds, 3), facts


def streaming():
    n = 40000
    a, b, d = (gpu.random((n, n), torch.float64) for _ in range(3))
    times, facts = _streamed(n, n, n, lambda: (torch.mm(a, b, out=d), torch.cuda.synchronize()))
    problem = "float64 40,000³ from the host, 4 GiB limit"
    yield Row(
        "streaming", problem, times["distgemm"], "PyTorch, all on the GPU", times["peer"], 0.85, 2.0 * n**3, facts=facts
    )

    m, k = 512, 4_000_000
    times, facts = _streamed(m, m, k)
    nbytes, problem = 16 * m * k, "float64 512 × 512 × 4,000,000 from the host, 4 GiB limit"
    yield Row("streaming", problem, times["distgemm"], "18 GB/s of input", nbytes / 18e9, 1, nbytes=nbytes, facts=facts)


ROWS = {"host": host, "streaming": streaming}
