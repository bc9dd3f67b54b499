"""The start and the end of MPI in this process: the two waits for other ranks that MPI gives no deadline."""

import ctypes
import fcntl
import os
import stat
import subprocess
import sys
import termios
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any

from distgemm.cluster import launcher
from distgemm.comm.notices import ANSWER_SECONDS, DEPARTURES, Kind, Notice, Notices

GRACE_SECONDS = 10.0  # for MPI to start on a busy node, and for a caller to handle a CommunicationError
_WATCHDOG = 'timeout "$1" cat; [ $? = 124 ] && { echo "$2" >&2; kill -KILL $PPID; }'

_lock = threading.RLock()
_leaving: list[Notices] = []
_failed: list[tuple[Notices, str]] = []
_kept: list[Any] = [_leaving, _failed]
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_kept))  # mpi4py finalises MPI after Python has freed its objects


def start_mpi(timeout: float) -> None:
    """Ends the process if MPI_Init outlasts the timeout. It holds the interpreter lock, so no thread could."""
    if not launcher.local_rank() or launcher.without_mpi.get():
        return
    seconds = f"{max(timeout, GRACE_SECONDS):g}"
    message = (
        f"distgemm: waited {seconds} s for the other ranks in the start of MPI; check that every rank starts MPI "
        "and is alive, or raise `timeout`"
    )
    command = ["/bin/sh", "-c", _WATCHDOG, "distgemm", seconds, message]
    with ExitStack() as stack:
        with suppress(OSError):  # an image without a shell goes unwatched
            stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL))
        launcher.load_mpi()


def keep(*objects: Any) -> None:
    """Keeps memory for good, because a transfer that was given up may yet read or write it."""
    _kept.append(objects)


def note_leaving(notices: Notices) -> None:
    with _lock:
        _leaving[:] = [each for each in (*_leaving, notices) if not each.is_settled()]


def note_failure(notices: Notices, reason: str) -> None:
    from mpi4py.run import set_abort_status

    _failed.append((notices, reason))
    set_abort_status(1)  # in place of MPI_Finalize, which would wait for every rank


def has_failed() -> bool:
    return bool(_failed)


def deliver_output() -> None:
    """Comes before MPI_Abort, on which MPICH's launcher drops whatever it has not yet read from the rank's pipes."""
    deadline = time.monotonic() + 2 * ANSWER_SECONDS
    for stream in (sys.stderr, sys.stdout):
        with suppress(AttributeError, OSError, ValueError):  # a stream that is missing or closed
            stream.flush()
            is_pipe = stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode)
            while is_pipe and any(fcntl.ioctl(stream, termios.FIONREAD, bytes(4))) and time.monotonic() < deadline:
                time.sleep(0.002)


def wind_down() -> None:
    """The last use of MPI, once every context is closed."""
    with _lock:
        deadline = time.monotonic() + ANSWER_SECONDS
        for notices in _leaving:
            while not notices.is_settled() and not _failed and time.monotonic() < deadline:
                time.sleep(0.001)
            notices.detach()
        keep(*_leaving)
        _leaving.clear()
    if _failed:
        _let_the_others_exit(*_failed[0])


def _let_the_others_exit(notices: Notices, reason: str) -> None:
    """MPI_Abort kills the ranks that are still handling their error, so those that answer get time."""
    heard = notices.heard
    notices.listen_until(lambda: len(heard) == notices.size - 1)
    if all(rank > notices.rank or each.kind in DEPARTURES for rank, each in heard.items()):
        with suppress(AttributeError, OSError, ValueError):
            sys.stderr.write(f"distgemm: ending the job, because {reason}\n")
    deliver_output()
    notices.tell_all(Notice(Kind.EXITING, 0, reason))
    done = *DEPARTURES, Kind.EXITING
    notices.listen_until(lambda: all(each.kind in done for each in heard.values()), GRACE_SECONDS)
