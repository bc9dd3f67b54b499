"""Each fault at each moment of a job, in the library and on the command line."""

import os
import signal
import sys

import pytest
from support.failing_jobs import (
    NEVER,
    UNNOTICED,
    check_the_others_are_told,
    run_with_fault,
    wait_until,
    watched_job,
)
from support.jobs import python

CPU = {"DISTGEMM_BACKEND": "cpu", "DISTGEMM_TRANSPORT": "mpi"}


@pytest.mark.parametrize(
    ("fault", "moment", "pattern", "own"),
    [
        ("out-of-memory", "multiply", r"rank 1 failed in multiply \(MemoryError", "MemoryLimitError: rank 1 ran out"),
        ("interrupted", "multiply", r"rank 1 failed in multiply \(KeyboardInterrupt\)", "KeyboardInterrupt"),
        ("interrupted", "planning", r"rank 1 failed in planning", "KeyboardInterrupt"),
        ("interrupted", "engine", r"rank 1 failed in the start of a context", "KeyboardInterrupt"),
        ("error", "end", r"rank 1 failed in a call \(RuntimeError", "RuntimeError"),
        ("mpi-error", "multiply", r"MPI failed on rank 1 in all_reduce", "CommunicationError: MPI failed"),
        ("error", "call", r"rank 1 left the context \(RuntimeError: the device fell", ""),
    ],
)
def test_a_rank_that_can_speak_says_what_happened(tmp_path, fault, moment, pattern, own):
    outcome, _ = check_the_others_are_told(tmp_path, fault, moment, NEVER, pattern, environment=CPU)
    assert (outcome or "").startswith(own)


@pytest.mark.parametrize(
    ("fault", "moment", "phase"),
    [
        ("absent", "context", "the start of a context"),
        ("stopped", "engine", "the start of a context"),
        ("killed", "planning", "planning"),
        ("absent", "call", "the start of a call"),
        ("killed", "multiply", "all_reduce"),
    ],
)
def test_a_silent_rank_is_named(tmp_path, fault, moment, phase):
    pattern = f"waited 2 s for the other ranks in {phase}, and rank 1 did not answer"
    check_the_others_are_told(tmp_path, fault, moment, 2, pattern, wrapper=UNNOTICED, environment=CPU)


def test_the_launcher_ends_a_job_whose_rank_it_saw_killed(tmp_path):
    outcomes, _ = run_with_fault(tmp_path, "killed", "multiply", NEVER)
    assert all(outcome.startswith("CommunicationError") for outcome in outcomes.values())


def test_a_rank_that_never_starts_mpi(tmp_path):
    _, log = run_with_fault(tmp_path, "absent", "mpi", 1)
    assert "waited 10 s for the other ranks in the start of MPI" in log


def test_a_program_that_finalises_mpi_itself_does_not_hang_there(tmp_path):
    check_the_others_are_told(tmp_path, "stopped", "call", 1, "rank 1 did not answer", environment={"FINALIZE": ""})


def test_a_late_rank_gets_no_wrong_result_and_writes_to_no_other_ranks_array(tmp_path):
    """Rank 0 reuses its arrays after the error, while its sends and receives are still posted."""
    code = """
import pathlib, time, numpy as np, distgemm as dg
from mpi4py import MPI
context, gave_up, came = dg.Context(), pathlib.Path("gave up"), pathlib.Path("came")
a, out = np.ones((600, 600)), np.zeros((600, 600))
plan = dg.plan(a, a, out=out, split="m", comm=context)
plan(a, a, out=out)
def until(path):
    while not path.exists():
        time.sleep(0.01)
        context.rank or MPI.COMM_WORLD.Iprobe()
if context.rank:
    plan._cache.latest.executor.launches.insert(0, lambda frame: until(gave_up))
    plan._cache.latest.executor.phases.insert(0, "")
else:
    context._dispatcher.team.timeout = 1
try:
    plan(a, a, out=out)
except dg.CommunicationError:
    out[:] = -1
    (came if context.rank else gave_up).touch()
    until(came)
    context.rank or (out == -1).all() and pathlib.Path("untouched").touch()
"""
    with watched_job([sys.executable, "-c", code], tmp_path, 2, CPU) as job:
        pass
    assert job.returncode == 1 and (tmp_path / "untouched").exists(), job.log


def test_a_rank_without_memory_for_the_result_leaves_the_context_usable():
    code = """
import resource, numpy as np, pytest, distgemm as dg
context, a = dg.Context(), np.ones((8000, 2))
assert (dg.matmul(a.T, a, comm=context) == 8000).all()
if context.rank == 1:
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20), resource.RLIM_INFINITY))
with pytest.raises(dg.MemoryLimitError, match="rank 1: no memory for a result"):
    dg.matmul(a, a.T, comm=context)
assert (dg.matmul(a.T, a, split="k", comm=context) == 8000).all()
"""
    python("-c", code, ranks=2, environment=CPU)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_may_close_and_exit_far_apart(ranks):
    """Leaving is no fault while the others only finish what was begun, or do work of their own."""
    code = """
import time, numpy as np, distgemm as dg
a = np.ones((300, 300))
with dg.Context() as context:
    plan = dg.plan(a, a, out_layout=dg.Root(), split="m", comm=context)
    plan(a, a)
    if context.rank == context.size - 1:
        plan._cache.latest.executor.launches.insert(0, lambda frame: time.sleep(0.5))
    result = plan(a, a)
    assert context.rank or (result == 300).all()
with dg.Context():
    assert (dg.matmul(a, a, split="k") == 300).all()
    time.sleep(2.5 * (context.rank == 0))
"""
    done = python("-c", code, ranks=ranks, environment=CPU)
    assert done.stdout + done.stderr == ""


ON_RANK_1 = """
import sys, distgemm.cli, distgemm.{module} as module, distgemm as dg
from mpi4py import MPI
def fail(*arguments, **keywords):
    raise {error}
if MPI.COMM_WORLD.rank == 1:
    module.{function} = fail
sys.exit(distgemm.cli.main("bench --m 99 --n 99 --k 99 --split k --timeout 600".split()))
"""


@pytest.mark.parametrize(
    ("module", "function", "error"),
    [
        ("diagnostics.benchmark", "verify", "OSError('a fault of its own')"),
        ("diagnostics.benchmark", "verify", "dg.ArgumentError('a fault of its own')"),
        ("cli.bench", "table", "dg.ArgumentError('a fault of its own')"),
    ],
)
def test_the_command_line_ends_the_job_when_one_rank_fails(tmp_path, module, function, error):
    code = ON_RANK_1.format(module=module, function=function, error=error)
    with watched_job([sys.executable, "-c", code], tmp_path) as job:
        pass
    assert job.returncode in (1, 2) and "a fault of its own" in job.log, job.log


@pytest.mark.parametrize("target", ["the launcher", "one rank"])
def test_ctrl_c_ends_the_job(tmp_path, target):
    code = """
import os, pathlib, sys, distgemm.cli, distgemm.diagnostics.benchmark as job
plan = job.plan
job.plan = lambda **keywords: (plan(**keywords), pathlib.Path(f"{os.getpid()}.rank").touch())[0]
sys.exit(distgemm.cli.main("bench --m 200 --n 200 --k 200 --split k --repeats 100000000 --timeout 600".split()))
"""
    with watched_job([sys.executable, "-c", code], tmp_path, 2) as job:
        wait_until(lambda: len(list(tmp_path.glob("*.rank"))) == 2, "the ranks to start")
        os.kill(job.pid if target == "the launcher" else int(max(tmp_path.glob("*.rank")).stem), signal.SIGINT)
    assert job.returncode != 0 and "Traceback" not in job.log, job.log


def test_a_commands_own_status_passes_through(tmp_path):
    code = """
import sys, distgemm.cli, distgemm.cli.bench as bench
bench.run_product = lambda *arguments, **keywords: sys.exit(75)
sys.exit(distgemm.cli.main("bench --m 9 --n 9 --k 9".split()))
"""
    with watched_job([sys.executable, "-c", code], tmp_path, 2) as job:
        pass
    assert job.returncode == 75 and "MPI_ABORT" not in job.log.upper(), job.log
