"""A user's program in which rank 1 meets a fault: `python faulty.py FAULT MOMENT TIMEOUT`.

Each rank writes how its calls ended to RANK.json, and how long the last ones took to RANK.seconds. None lets the error
end it, so a status other than 0 is distgemm's. Four ranks form a 2 x 2 grid, and any other number splits k.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

import distgemm as dg
from distgemm.runtime import planner, selection

FAULT, MOMENT, TIMEOUT = sys.argv[1:]
RANK = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"])
TEAMS = []


def crash():
    raise RuntimeError("the device fell off the bus")


def break_mpi():
    """MPI's own error, for the next transfer's communicator."""
    from mpi4py import MPI

    TEAMS[0].comm = MPI.COMM_SELF


FAULTS = {
    "absent": lambda: time.sleep(600),
    "stopped": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "interrupted": lambda: signal.raise_signal(signal.SIGINT),
    "out-of-memory": lambda: np.empty(2**60, np.uint8),
    "error": crash,
    "mpi-error": break_mpi,
    "exit": sys.exit,
}


def at(moment):
    if RANK == 1 and moment == MOMENT:
        FAULTS[FAULT]()


def before(moment, function):
    return lambda *arguments: (at(moment), function(*arguments))[1]


def multiply():
    at("mpi")
    from mpi4py import MPI

    selection.make_engine = before("engine", selection.make_engine)
    planner.pipeline.compile = before("planning", planner.pipeline.compile)
    MPI.COMM_WORLD.Barrier()  # so that a slow start does not count against the timeout
    at("context")
    context = dg.Context(timeout=float(TIMEOUT) if MOMENT == "context" else None)
    dispatcher = context._dispatcher
    TEAMS.append(dispatcher.team)
    if context.transport == "nccl":
        # After the ranks have met over MPI, so the others are left inside NCCL's own start.
        transport = dispatcher.planner.transport
        transport._start = before("nccl", transport._start)

    # Large enough that messages wait for their receiver.
    a, b = (np.random.default_rng(seed).integers(-9, 10, (601, 601)).astype(float) for seed in (1, 2))
    out, expected = np.full_like(a, np.nan), a @ b
    if MOMENT in ("planning", "nccl"):
        dispatcher.team.timeout = float(TIMEOUT)
    if context.size == 4:
        cyclic = dg.BlockCyclic(grid=(2, 2), block=(64, 64))
        a, b = (dg.redistribute(each, dg.Replicated(), cyclic, comm=context) for each in (a, b))
        keywords = {"a_layout": cyclic, "b_layout": cyclic, "out_layout": dg.Replicated(), "split": {"m": 2, "n": 2}}
    else:
        keywords = {"split": "k"}
    plan = dg.plan(a, b, out=out, comm=context, **keywords)
    if context.size == 4 and context.transport == "nccl":
        assert len(transport._communicators) >= 3  # the row, the column, and all
    if MOMENT != "first-multiply":
        assert (plan(a, b, out=out) == expected).all()
    dispatcher.team.timeout = float(TIMEOUT)
    executor = plan._cache.latest.executor
    place = executor.phases.index("multiply")
    executor.launches[place] = before(MOMENT if "multiply" in MOMENT else "", executor.launches[place])
    dispatcher.engine.end = before("end", dispatcher.engine.end)
    at("call")
    start = time.monotonic()
    try:
        for _ in range(2):
            out[:] = np.nan
            assert (plan(a, b, out=out) == expected).all()
    except dg.CommunicationError as error:
        Path(f"{RANK}.seconds").write_text(str(time.monotonic() - start))
        try:
            plan(a, b, out=out)
        except dg.CommunicationError as refusal:
            assert "failed earlier" in str(refusal)
            raise error from None


os.environ["DISTGEMM_TIMEOUT"] = TIMEOUT if MOMENT in ("mpi", "engine") else "600"
if MOMENT == "mpi" and RANK != 1:
    dg.Context()
try:
    multiply()
    outcome = "finished"
except (Exception, KeyboardInterrupt) as error:
    if RANK == 1 and MOMENT == "call":
        raise
    outcome = f"{type(error).__name__}: {error}"
Path(f"{RANK}.json").write_text(json.dumps(outcome))
if "FINALIZE" in os.environ:
    sys.modules["mpi4py.MPI"].Finalize()
