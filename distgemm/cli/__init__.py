"""The command line. Rank 0 prints; bad usage or input exits 2, and a failure 1."""

import ctypes
import json
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from distgemm import __version__
from distgemm.cli import bench, demo, flags, info, plan, run
from distgemm.errors import ArgumentError, CommunicationError, DistGemmError, UnsupportedError
from distgemm.runtime.launcher import is_first_rank

_COMMANDS = {"run": run, "bench": bench, "plan": plan, "info": info}


def _parser(arguments: Sequence[str]) -> flags.Parser:
    parser = flags.Parser(
        prog="distgemm",
        description="Matrix products on many GPUs. Without a command: a verified product with each split.",
    )
    parser.add_argument("--version", action="version", version=f"distgemm {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_flags(command)
        command.set_defaults(execute=module.execute)
    # A command would overwrite flags that stand before it with its defaults, so there they are refused.
    if not set(arguments) & set(_COMMANDS):
        flags.add_context_flags(parser)
    parser.set_defaults(execute=demo.execute)
    return parser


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
        options = _parser(arguments).parse_args(arguments)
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
