"""Runs many calls or many contexts, and prints what each rank holds after a warm-up and at the end."""

import gc
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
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
        held["device bytes"] = device_bytes()
    return held


def device_bytes():
    """This process's, or the whole card's where a container hides which process that is."""
    import cupy

    cupy.get_default_memory_pool().free_all_blocks()
    WORLD.Barrier()  # ranks may share the GPU
    query = "nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"
    mebibytes = dict(line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    own, (free, total) = mebibytes.get(str(os.getpid()), ""), cupy.cuda.runtime.memGetInfo()
    WORLD.Barrier()
    return int(own) << 20 if own.isdigit() else total - free


def multiply(case, comm=None):
    """No two cases have the same shapes."""
    m, n, k = (1 + case // 13**power % 13 for power in range(3))
    a, b, keywords = A[:m, :k], B[:k, :n], {"split": ("k", "auto")[case % 2], "comm": comm}
    if case % 50 == 0:
        with pytest.raises(dg.ArgumentError):
            dg.matmul(a, B[: k + 1 + WORLD.rank], **keywords)
    product = dg.plan(a, b, **keywords) if case % 49 == 0 else partial(dg.matmul, **keywords)  # and never closed
    assert (product(a, b) == a @ b).all()


def open_and_close(case):
    """A context of one's own, or the default one of a communicator that is then freed."""
    if case % 2:
        with dg.Context() as context:
            multiply(2000 + case % 4, context)
    else:
        comm = WORLD.Dup()
        multiply(2000 + case % 4, comm)
        comm.Free()


def new_shape(case):
    """Every call has a shape of its own. Each rank has a stripe of k."""
    m, n, k = (1 + case * 7919 % 32**3 // 32**power % 32 for power in range(3))
    a, b = A[:m, : 32 + k], B[: 32 + k, :n]
    product = dg.matmul(a, b, a_layout=dg.Sharded("k"), b_layout=dg.Sharded("k"))
    assert (product == WORLD.size * a @ b).all()


def leak(_):
    LEAKED.append((WORLD.Dup(), os.open(os.devnull, os.O_RDONLY), np.ones(1 << 16)))


if __name__ == "__main__":
    step = {"calls": multiply, "contexts": open_and_close, "shapes": new_shape, "leak": leak}[sys.argv[1]]
    warm_up, count = map(int, sys.argv[2:])
    marks = []
    holdings()  # which itself makes MPI's pools grow
    # The warm-up fills the bounded caches. Then two new cases take turns ten times, so plans are both made and found.
    later = [warm_up + (number if step is new_shape else number // 20 * 2 + number % 2) for number in range(count)]
    for cases in (range(warm_up), later):
        for case in cases:
            step(case)
        marks.append(holdings())
    growth = WORLD.gather({name: marks[1][name] - marks[0][name] for name in marks[0]})
    if growth:
        print(json.dumps({name: max(each[name] for each in growth) for name in growth[0]}))
