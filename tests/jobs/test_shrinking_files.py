"""A file that shrinks under a rank's map gives a failure that names it, in place of a bare SIGBUS."""

import os
import signal
import sys

import numpy as np
import pytest
from support.failing_jobs import watched_job
from support.file_jobs import integers
from support.jobs import python

# Just before a step the files that match a pattern are cut to a fraction of their size.
SHRINKING = """
import glob, os, sys
from distgemm.cli import main
from distgemm.outofcore import inputs, job, verification
step, pattern, fraction = sys.argv[1:4]
owner = {"multiply": job.FileProduct, "copy": inputs.Input, "verify": verification}[step]
original, job._LOADED_BYTES = getattr(owner, step), 0
def shrinking(*arguments):
    for path in glob.glob(pattern):
        os.truncate(path, int(os.path.getsize(path) * float(fraction)))
    return original(*arguments)
setattr(owner, step, shrinking)
sys.exit(main(["run", "A.npy", "B.npy", "-o", "D.npy", "--verify", "--backend=cpu", "--transport=mpi"]))
"""
# Under nohup the job is killed and has no exit status, and the tests themselves may run under it.
WITH_SIGHUP = "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)" + SHRINKING


@pytest.fixture(autouse=True)
def files(tmp_path):
    np.save(tmp_path / "A", integers(300, 200))
    np.save(tmp_path / "B", integers(200, 100).astype(">f8"))
    np.save(tmp_path / "D", [42])


@pytest.mark.parametrize(
    ("step", "pattern"),
    [("multiply", "A.npy"), ("copy", "B.npy"), ("multiply", ".distgemm.*.b"), ("verify", ".*.part")],
)
def test_the_file_is_named(tmp_path, step, pattern):
    error = python("-c", WITH_SIGHUP, step, pattern, 0.5, cwd=tmp_path, status=1).stderr
    (path,) = tmp_path.glob(pattern)
    assert f"{path.name} has changed during the job" in error and np.load(tmp_path / "D.npy") == 42


def test_a_fault_in_another_thread_while_the_interpreter_is_locked(tmp_path):
    """NumPy keeps the lock for a product with a small result, and the BLAS gives its last rows to another thread."""
    np.save(tmp_path / "A", integers(400, 2000))
    np.save(tmp_path / "B", integers(2000, 1))
    error = python("-c", WITH_SIGHUP, "multiply", "A.npy", 0.9, cwd=tmp_path, status=1).stderr
    assert "A.npy has changed during the job" in error


def test_the_job_ends_on_several_ranks_and_under_nohup(tmp_path):
    command = ["nohup", sys.executable, "-c", SHRINKING, "multiply", "A.npy", 0]
    with watched_job(command, tmp_path, 2) as job:
        pass
    assert job.returncode not in (0, signal.SIGBUS) and "A.npy has changed during the job" in job.log
    assert os.path.getsize(tmp_path / "A.npy") == 0 and np.load(tmp_path / "D.npy") == 42
