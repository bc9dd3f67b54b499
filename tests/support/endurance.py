"""Runs many calls or many contexts, and prints what each rank holds after a warm-up and at the end."""

import gc
import json
import os
import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

import distgemm as dg

WORLD = MPI.COMM_WORLD
ON_GPU = os.environ.get("DISTGEMM_BACKEND") == "cuda"
LEAKED = []
A, B = (np.random.default_rng(seed).integers(-9, 10, (64, 64)).astype(float) for seed in (1, 2))


def communicators():
    """MPI has no count, but it reuses freed handles, so the highest of many new ones grows with those in use."""
    copies = [MPI.COMM_SELF.Dup() for _ in range(500)]
    highest = max(each.py2f() % 2**26 for each in copies)
    for each in copies:
        each.Free()
    return highest


def holdings():
    gc.collect()
    WORLD.Barrier()
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    held = {
        "communicators": communicators(),
        "host bytes": int(status["RssAnon"].split()[0]) * 1024,
        "python blocks": sys.getallocatedblocks(),
        "file handles": len(os.listdir("/proc/self/fd")),
        "threads": int(status["Threads"]),
    }
    if ON_GPU:
        import cupy

        cupy.get_default_memory_pool().free_all_blocks()
        WORLD.Barrier()  # ranks may share the GPU
        free, total = cupy.cuda.runtime.memGetInfo()
        held["device bytes"] = total - free
        WORLD.Barrier()
    return held


def multiply(number, comm=None):
    """Two new shapes take turns for six calls, so that plans are both made and found."""
    case = number // 6 * 2 + number % 2
    m, n, k = (1 + case // 17**power % 17 for power in range(3))
    a, b, split = A[:m, :k], B[:k, :n], ("m", "n", "k", "auto")[case % 4]
    if number % 50 == 0:
        try:
            dg.matmul(a, B[: k + 1 + WORLD.rank], comm=comm)
        except dg.ArgumentError:
            pass
        else:
            raise AssertionError("a wrong k was taken")
    if number % 25:
        result = dg.matmul(a, b, split=split, comm=comm)
    else:
        result = dg.plan(a, b, split=split, comm=comm)(a, b)  # and never closed
    assert (result == a @ b).all()


def open_and_close(number):
    """A context of one's own, or the default one of a communicator that is then freed."""
    if number % 2:
        with dg.Context() as context:
            multiply(2000 + number % 20, context)
    else:
        comm = WORLD.Dup()
        multiply(2000 + number % 20, comm)
        comm.Free()


def leak(_):
    LEAKED.append((WORLD.Dup(), os.open(os.devnull, os.O_RDONLY), np.ones(1 << 16)))


if __name__ == "__main__":
    step = {"calls": multiply, "contexts": open_and_close, "leak": leak}[sys.argv[1]]
    warm_up, count = map(int, sys.argv[2:])
    marks = []
    holdings()  # which itself makes MPI's pools grow
    for numbers in (range(warm_up), range(warm_up, warm_up + count)):
        for number in numbers:
            step(number)
        marks.append(holdings())
    growth = WORLD.gather({name: marks[1][name] - marks[0][name] for name in marks[0]})
    if growth:
        print(json.dumps({name: max(each[name] for each in growth) for name in growth[0]}))
