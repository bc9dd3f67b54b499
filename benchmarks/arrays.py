"""What Arrays add to the host time of a call, on one CPU rank."""

import itertools

import numpy as np

import distgemm as dg
from benchmarks.harness import Row, race, wall_seconds

ALLOWANCE = 20e-6
CYCLIC = dg.BlockCyclic((1, 1), (4, 4))


def _row(problem, contenders, peer, rounds):
    times = race(contenders, wall_seconds, rounds)
    added = times["distgemm"] - times["peer"]
    problem = f"{problem}: {added * 1e6:.0f} µs more"
    return Row("arrays", problem, times["distgemm"], peer, times["peer"], times["peer"] / (times["peer"] + ALLOWANCE))


def _repeated(context, x):
    a = dg.distribute(x[:16, :16], CYCLIC, comm=context)
    local, layouts = a.local, {"a_layout": CYCLIC, "b_layout": CYCLIC}
    np.testing.assert_allclose((a @ a).local, local @ local)
    contenders = {"distgemm": lambda: a @ a, "peer": lambda: dg.matmul(local, local, **layouts, comm=context)}
    return _row("float64 16³ on Arrays", contenders, "plain arrays", 2001)


def _new_slices(context, x):
    """No call has the extents of an earlier one. The views are made beforehand, on both sides."""
    a, extents = dg.distribute(x, CYCLIC, comm=context), list(itertools.product(range(2, 20), repeat=3))
    views = ([(each[k : k + m, n : n + k], each[m : m + k, k : k + n]) for m, n, k in extents] for each in (a, x))
    ours, theirs = (iter(pairs[first::2]) for first, pairs in enumerate(views))
    np.testing.assert_allclose((a[1:30, 3:24] @ a[2:23, 5:]).local, x[1:30, 3:24] @ x[2:23, 5:])
    contenders = {"distgemm": lambda: dg.matmul(*next(ours)), "peer": lambda: dg.matmul(*next(theirs), comm=context)}
    return _row("new slices of a block-cyclic Array", contenders, "new shapes", 2001)


def arrays():
    x = np.random.default_rng(0).random((40, 40))
    with dg.Context(backend="cpu") as context:
        yield _repeated(context, x)
        yield _new_slices(context, x)


ROWS = {"arrays": arrays}
