"""The command line. Rank 0 prints; bad usage or input exits 2, and a failure 1."""

import ctypes
import json
import os
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from distgemm.cli import flags
from distgemm.cli.commands import parser_for
from distgemm.cluster.launcher import is_first_rank
from distgemm.comm.lifetime import deliver_output, has_failed
from distgemm.errors import ArgumentError, CommunicationError, DistGemmError, UnsupportedError
from distgemm.outofcore.progress import say

_SECONDS_TO_AGREE = 5


def _world() -> Any:
    """MPI's world communicator, or None unless MPI is running."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi.COMM_WORLD if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None


def _is_printer() -> bool:
    return world.rank == 0 if (world := _world()) else is_first_rank()


def _all_ranks_failed() -> bool:
    """Whether the other ranks have raised an error too, so that one can print and all end in good order."""
    if not (world := _world()):
        return True
    barrier, deadline = world.Ibarrier(), time.monotonic() + _SECONDS_TO_AGREE
    while not barrier.Test():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True


@contextmanager
def _output_as_notes() -> Iterator[None]:
    """Sends standard output to standard error. NCCL and MPI log there, but it belongs to the report."""
    try:
        kept = os.dup(1)
    except OSError:
        raise ArgumentError("standard output is closed; send it to /dev/null instead") from None
    os.dup2(2, 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(kept, 1)
        os.close(kept)


def _print_report(text: str) -> bool:
    """Whether the text could be printed. The other ranks are leaving by now, so a failure is not raised."""
    try:
        print(text, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python would try again as it exits
        if not isinstance(error, BrokenPipeError):
            say(f"cannot write the report: {error.strerror}")
        return False
    return True


def _end_the_job(status: int) -> int:
    """Aborts all ranks, which would wait for this one after it has failed alone."""
    if (world := _world()) and world.size > 1:
        deliver_output()
        world.Abort(status)
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = flags.join_negative_values(sys.argv[1:] if arguments is None else arguments)
    try:
        options = parser_for(arguments).parse_args(arguments)
        with _output_as_notes():
            report = options.execute(options)
        text = json.dumps(report.facts, allow_nan=False) if options.json else report.text
        is_delivered = not _is_printer() or _print_report(text)
        if report.failure:
            raise DistGemmError(report.failure)
    except DistGemmError as error:
        status = 2 if isinstance(error, ArgumentError | UnsupportedError) else 1
        is_alone = isinstance(error, CommunicationError) or has_failed() or not _all_ranks_failed()
        if is_alone or _is_printer():
            say(str(error))
        return _end_the_job(status) if is_alone else status
    except KeyboardInterrupt:
        return _end_the_job(130)
    except Exception:
        traceback.print_exc()
        return _end_the_job(1)
    return 0 if is_delivered else 1
