"""The command line. Rank 0 prints; bad usage or input exits 2, and a failure 1."""

import ctypes
import json
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from distgemm.cli import flags
from distgemm.cli.commands import parser_for
from distgemm.errors import ArgumentError, CommunicationError, DistGemmError, UnsupportedError
from distgemm.runtime.launcher import is_first_rank


def _is_printer() -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi.COMM_WORLD.rank == 0 if mpi and mpi.Is_initialized() else is_first_rank()


@contextmanager
def _output_as_notes() -> Iterator[None]:
    """NCCL and MPI libraries log to standard output, which belongs to the report."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(kept, 1)
        os.close(kept)


def _end_the_job(status: int) -> int:
    """This rank has failed alone, and the others would wait for it."""
    mpi = sys.modules.get("mpi4py.MPI")
    sys.stderr.flush()
    if mpi and mpi.Is_initialized() and mpi.COMM_WORLD.size > 1:
        mpi.COMM_WORLD.Abort(status)
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = flags.join_negative_values(sys.argv[1:] if arguments is None else arguments)
    try:
        options = parser_for(arguments).parse_args(arguments)
        with _output_as_notes():
            report = options.execute(options)
        if _is_printer():
            print(json.dumps(report.facts, allow_nan=False) if options.json else report.text, flush=True)
        if report.failure:
            raise DistGemmError(report.failure)
    except CommunicationError as error:
        print(f"distgemm: {error}", file=sys.stderr)
        return _end_the_job(1)
    except DistGemmError as error:
        if _is_printer():
            print(f"distgemm: {error}", file=sys.stderr, flush=True)
        return 2 if isinstance(error, ArgumentError | UnsupportedError) else 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return _end_the_job(130)
    except Exception:
        traceback.print_exc()
        return _end_the_job(1)
    return 0
