"""Jobs that are meant to fail: each must end by itself, and leave no process behind."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

PROGRAM = Path(__file__).with_name("faulty.py")
PATIENCE = 90  # far below the timeout of the jobs that have to end without it
NEVER = 600
# The launcher takes a rank under this shell for alive, as srun without -K takes a killed one.
UNNOTICED = ("sh", "-c", '"$@"; status=$?; [ $status != 137 ] || sleep 600; exit $status', "sh")


def processes_in(folder):
    """Launchers put ranks in process groups of their own, but in the job's folder."""
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (path / "cwd").readlink() == folder.resolve() and int(path.name) != os.getpid():
                found.append(int(path.name))
    return found


@contextmanager
def watched_job(command, folder, ranks=3, environment=None):
    """Yields the launcher. Afterwards it has `returncode`, and its output in `log`. `folder` is the job's alone."""
    log, environment = folder / "log", os.environ | (environment or {})
    with log.open("w") as file:
        arguments = ["mpirun", "-n", str(ranks), *map(str, command)]
        job = subprocess.Popen(
            arguments, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.STDOUT
        )
    try:
        yield job
        _wait_for_launcher(job, folder)
        job.log = log.read_text()
        assert job.returncode is not None, f"the job hangs\n{job.log}"
        wait_until(lambda: not processes_in(folder), "the job's processes to end")
    finally:
        for process in processes_in(folder):
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        job.wait()


def _wait_for_launcher(job, folder):
    """Open MPI 4's mpirun may deadlock after it has killed a rank inside MPI_Finalize, also without distgemm."""
    is_open_mpi_4, was_alone = Path(shutil.which("mpirun")).resolve().name == "orterun", False
    for _ in range(PATIENCE // 5):
        with suppress(subprocess.TimeoutExpired):
            return job.wait(5)
        is_alone = processes_in(folder) == [job.pid]
        if is_open_mpi_4 and was_alone and is_alone:
            job.kill()
        was_alone = is_alone


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.05)


def run_with_fault(folder, fault, moment, timeout, *, ranks=3, wrapper=(), environment=None):
    """How the calls ended on each rank that got to say so, and the job's output."""
    with watched_job([*wrapper, sys.executable, PROGRAM, fault, moment, timeout], folder, ranks, environment) as job:
        pass
    assert job.returncode != 0, job.log
    return {int(path.stem): json.loads(path.read_text()) for path in folder.glob("*.json")}, job.log


def check_the_others_are_told(folder, fault, moment, timeout, pattern, ranks=3, **keywords):
    outcomes, log = run_with_fault(folder, fault, moment, timeout, ranks=ranks, **keywords)
    for rank in (0, *range(2, ranks)):
        assert re.match(f"CommunicationError: .*{pattern}", outcomes.get(rank, "")), (outcomes, log)
    return outcomes.get(1), log
