"""Calls that meet something for the first time: a shape, or the process itself. Each runs in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

from benchmarks.harness import Row

_SIDES = [(m, n, k) for m in (3, 8, 13, 20) for n in (4, 9, 16) for k in (5, 12, 24)]
_BATCH = 10_000


def _in_new_process(measurement, cache, *arguments):
    command = [sys.executable, "-m", "benchmarks.first_calls", measurement.__name__, *map(str, arguments)]
    caches = {"XDG_CACHE_HOME": cache, "CUDA_CACHE_PATH": cache}  # NVRTC has one of its own
    done = subprocess.run(command, env=os.environ | caches, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def _seconds_of_a_product(a_shape, b_shape):
    """The time of one blocking call on CuPy arrays, with the import of distgemm if this is the first."""
    import cupy
    import numpy as np

    random = np.random.default_rng(0)
    a, b = random.standard_normal(a_shape), random.standard_normal(b_shape)
    x, y, d = map(cupy.asarray, (a, b, np.full((*a_shape[:-1], b_shape[-1]), np.nan)))
    cupy.cuda.runtime.deviceSynchronize()
    start = time.perf_counter()
    import distgemm as dg

    dg.matmul(x, y, out=d)
    seconds = time.perf_counter() - start
    np.testing.assert_allclose(d.get(), a @ b, atol=1e-11)
    return seconds


def new_small_shapes():
    return [_seconds_of_a_product((_BATCH, m, k), (_BATCH, k, n)) for m, n, k in _SIDES][1:]


def first_product(*shape):
    return _seconds_of_a_product(shape, shape)


def first_small():
    with tempfile.TemporaryDirectory() as cache:
        times = _in_new_process(new_small_shapes, cache)
    problem = f"float64, batch {_BATCH:,}, empty kernel cache: the median of {len(times)} new shapes"
    yield Row("first-small", problem, median(times), "the goal", 1e-3, 1, facts={"worst_seconds": max(times)})


def first_call():
    for name, shape in (("512³", (512, 512)), (f"8³, batch {_BATCH:,}", (_BATCH, 8, 8))):
        with tempfile.TemporaryDirectory() as cache:
            empty, *filled = (_in_new_process(first_product, cache, *shape) for _ in range(4))
        problem = f"float64 {name}: the import and first call of a process"
        yield Row("first-call", problem, median(filled), "the goal", 1, 1, facts={"empty_cache_seconds": empty})


ROWS = {"first-small": first_small, "first-call": first_call}

if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*map(int, sys.argv[2:]))))
