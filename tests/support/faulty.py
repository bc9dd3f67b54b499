"""A user's program in which rank 1 meets a fault: `python faulty.py FAULT MOMENT TIMEOUT`.

Each rank writes how its calls ended to RANK.json. None lets the error end it, so a status other than 0 is distgemm's.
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
    planner.rank_program = before("planning", planner.rank_program)
    MPI.COMM_WORLD.Barrier()  # so that a slow start does not count against the timeout
    at("context")
    context = dg.Context(timeout=float(TIMEOUT) if MOMENT == "context" else None)
    dispatcher = context._dispatcher
    TEAMS.append(dispatcher.team)
    if context.transport == "nccl":
        # After the ranks have met over MPI, so the others are left inside NCCL's own start.
        transport = dispatcher.planner.transport
        transport._watched = before("nccl", transport._watched)

    # Large enough that messages wait for their receiver.
    a, b = (np.random.default_rng(seed).integers(-9, 10, (601, 601)).astype(float) for seed in (1, 2))
    out, expected = np.full_like(a, np.nan), a @ b
    if MOMENT in ("planning", "nccl"):
        dispatcher.team.timeout = float(TIMEOUT)
    plan = dg.plan(a, b, out=out, split="k", comm=context)
    if MOMENT != "first-multiply":
        assert (plan(a, b, out=out) == expected).all()
    dispatcher.team.timeout = float(TIMEOUT)
    executor = plan._shelf.latest.executor
    place = executor.phases.index("multiply")
    executor.launches[place] = before(MOMENT if "multiply" in MOMENT else "", executor.launches[place])
    dispatcher.engine.end = before("end", dispatcher.engine.end)
    at("call")
    try:
        for _ in range(2):
            out[:] = np.nan
            assert (plan(a, b, out=out) == expected).all()
    except dg.CommunicationError as error:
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
