"""The `run` command inside the test's own process, on one CPU rank and without MPI."""

import contextlib
import io
import json
import shlex
import signal

import numpy as np

from distgemm.cli import main
from distgemm.cluster.launcher import without_mpi


def integers(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-99, 99, shape).astype(float)


def attempt(line):
    """The exit status, standard output and standard error."""
    out, err, token = io.StringIO(), io.StringIO(), without_mpi.set(True)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGTERM)}
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = main(["run", *shlex.split(line), "--json", "--backend=cpu", "--transport=mpi"])
    except SystemExit as stop:
        status = stop.code
    finally:
        without_mpi.reset(token)
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return status, out.getvalue(), err.getvalue()


def run(line, status=0):
    """The JSON report, or after a failure what was written to standard error."""
    found, out, err = attempt(line)
    assert found == status and "Traceback" not in err, f"{line} gave {found}\n{err}"
    return err if status else json.loads(out)


def throw(error):
    raise error


def hidden_files(folder):
    return sorted(path.name for path in folder.glob(".*"))
