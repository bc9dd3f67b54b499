"""Dry runs of very large jobs, and other inputs that are hard to plan."""

import json
import subprocess
import sys
import time

from benchmarks.harness import Row

_GOAL_SECONDS = 5


def _timed(*arguments):
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)
    return time.perf_counter() - start, done


def _plan(ranks, m, n, k, *layouts):
    flags = [f"--{role}-layout={layout}" for role, layout in zip(("a", "b", "out"), layouts)]
    sizes = f"--ranks={ranks}", f"--m={m}", f"--n={n}", f"--k={k}"
    return _timed("-m", "distgemm", "plan", *sizes, *flags, "--dtype=float64", "--json")


def cube():
    seconds, done = _plan(4096, 65536, 65536, 65536, *["block-cyclic:64x64:256x256"] * 3)
    plan = json.loads(done.stdout)
    traffic = plan["bytes_received"] / plan["lower_bound_bytes"]
    assert traffic <= 1.25
    problem = f"planning float64 65,536³ on 4,096 ranks, to {traffic:.2f}× the lower bound"
    yield Row("cube", problem, seconds, "the goal", _GOAL_SECONDS, 1)


def planning():
    """Each time is that of a whole process."""
    start = "import numpy as np, distgemm as dg; "
    tight = "a = np.ones((1000, 1000), 'f2'); dg.matmul(a, a, comm=dg.Context(backend='cpu', memory_limit=20000))"
    huge = "a = np.ones((10**7, 1)); dg.plan(a, a.T, comm=dg.Context(backend='cpu'))"
    for problem, refusal, (seconds, done) in (
        ("float16 1000³ within 20,000 bytes, refused", "the limit is", _timed("-c", start + tight)),
        ("a plan for a 10⁷ × 10⁷ result", "", _timed("-c", start + huge)),
        ("200,000³ in blocks of 1 × 1 on 64 ranks", "", _plan(64, *[200_000] * 3, *["block-cyclic:8x8:1x1"] * 3)),
        ("sharded on k over 100,000 ranks, refused", "at most", _plan(10**5, 4096, 4096, 10**7, *["sharded:k"] * 2)),
    ):
        assert refusal in done.stderr and bool(done.returncode) == bool(refusal), done.stderr
        yield Row("planning", problem, seconds, "the goal", _GOAL_SECONDS, 1)


ROWS = {"cube": cube, "planning": planning}
