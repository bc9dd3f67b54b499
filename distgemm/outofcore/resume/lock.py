"""The lock that gives a job an output file to itself."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from distgemm.errors import ArgumentError
from distgemm.outofcore.files.arrays import writing

_PATIENCE = 3  # seconds; the ranks of a job that was just killed may take a moment to go


def _refusal(output: Path) -> ArgumentError:
    return ArgumentError(f"another job is writing {output}; wait for it, or write elsewhere")


def _take(descriptor: int, output: Path) -> None:
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise _refusal(output) from None
            time.sleep(0.05)
            continue
        except OSError:
            pass  # Some file systems have no locks. There a job still fails if its output was replaced meanwhile.
        return


@contextmanager
def locked(path: Path, output: Path) -> Iterator[None]:
    """Holds the lock file `path`, which only a job that is killed leaves behind."""
    with writing(output, ArgumentError):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        _take(descriptor, output)
        try:
            is_current = os.path.samestat(os.fstat(descriptor), path.stat())
        except OSError:
            is_current = False
        if not is_current:  # its holder was alive, and has removed it
            raise _refusal(output)
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()
    finally:
        os.close(descriptor)


def check_abandoned(partial: Path, output: Path) -> None:
    """Refuses a partial file that is in use. A job of release 0.1.0 locks only that."""
    with partial.open("r+b") as file:
        _take(file.fileno(), output)
