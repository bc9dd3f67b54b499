"""Turns SIGBUS, which a rank gets when a file under one of its maps has shrunk, into a failure that names the file.

No Python code in the rank can do so: the fault may hit a thread of the BLAS while another one holds the interpreter
lock. So the rank's handler only writes to a pipe, and a small process at the other end, which runs this file as a
script, reports and ends the rank. That is why this file imports nothing of the package.
"""

import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

_STOPS = {signal.SIGUSR1, signal.SIGTERM, signal.SIGINT, signal.SIGHUP}  # a scheduler sends these to every process
_SECONDS_TO_DELIVER = 0.2  # a launcher drops what it has not yet read from a rank that fails


def _stamp(path: str) -> str:
    with suppress(OSError):
        status = os.stat(path)
        return f"{status.st_size} {status.st_mtime_ns}"
    return ""


@contextmanager
def naming_bus_errors(inputs: Iterable[str], written: Mapping[str, int], output: str) -> Iterator[None]:
    """Names one of `inputs` that has changed since now, or one of `written` that lacks the bytes given for it."""
    import ctypes
    import subprocess

    with ExitStack() as stack:
        # With _exit as its handler SIGHUP, whose number is 1, gives the status of any other failure.
        ending = signal.SIGHUP if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL else signal.SIGKILL
        command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(ending.value), output]
        for path in dict.fromkeys(inputs):
            command += path, "0", _stamp(path)
        for path, size in written.items():
            command += path, str(size), ""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)  # which the process inherits
        try:
            reporter = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        except OSError:
            reporter = None  # the job goes unwatched where no process can be started
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if reporter and reporter.stdin:
            stack.enter_context(reporter)
            stack.callback(reporter.kill)
            pipe = reporter.stdin.fileno()
            os.set_blocking(pipe, False)
            old_pipe = signal.set_wakeup_fd(pipe, warn_on_full_buffer=False)
            stack.callback(signal.set_wakeup_fd, old_pipe)
            old_handler = signal.signal(signal.SIGBUS, lambda *_: None)
            stack.callback(signal.signal, signal.SIGBUS, old_handler or signal.SIG_DFL)
            if ending == signal.SIGHUP:
                libc = ctypes.CDLL(None)
                libc.signal(ending, libc._exit)
                stack.callback(signal.signal, ending, signal.SIG_DFL)
        yield


def _has_changed(path: str, least: str, stamp: str) -> bool:
    """A file that was written anew may have its size again."""
    with suppress(OSError):
        return os.stat(path).st_size < int(least) or stamp not in ("", _stamp(path))
    return False


def _report(rank_process: str, ending: str, output: str, *facts: str) -> None:
    """The pipe brings the number of each signal that the rank gets. A faulting thread repeats its fault meanwhile."""
    while signal.SIGBUS not in (numbers := os.read(0, 4096)):
        if not numbers:
            return
    try:
        paths = facts[::3]
        if changed := [path for path, *state in zip(paths, facts[1::3], facts[2::3]) if _has_changed(path, *state)]:
            cause = f"{', '.join(changed)} has changed during the job, and was cut short as it was read"
        else:
            cause = f"a disk is full or has failed, or one of these was cut short during the job: {', '.join(paths)}"
        os.write(2, os.fsencode(f"distgemm: {cause}; {output} was not written\n"))
        time.sleep(_SECONDS_TO_DELIVER)
    finally:
        if os.getppid() == int(rank_process):
            os.kill(int(rank_process), int(ending))


if __name__ == "__main__":
    _report(*sys.argv[1:])
