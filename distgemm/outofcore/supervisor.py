"""What a long job shows of its progress, and how it is told to stop."""

import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from distgemm.comm.team import Team

_Value = TypeVar("_Value")
STYLES = ("auto", "bar", "lines", "none")
_SIGNALS = (signal.SIGUSR1, signal.SIGTERM)
_LAUNCHERS = ("mpirun", "mpiexec", "orterun", "prterun")
_QUIET_SECONDS = 1  # a job that is over by then shows nothing
_LONGEST_SILENCE = 60


class Stopped(Exception):
    """Raised on every rank at once, when one of them has been signalled."""


class Signals:
    """Notes SIGUSR1 and SIGTERM, which SLURM sends before it ends a job."""

    def __init__(self) -> None:
        self.received: str | None = None

    def listen(self) -> None:
        for number in _SIGNALS:
            signal.signal(number, self._note)

    def _note(self, number: int, frame: object) -> None:
        self.received = signal.Signals(number).name


@contextmanager
def noted_signals() -> Iterator[Signals]:
    signals = Signals()
    signals.listen()
    try:
        yield signals
    finally:
        # The process is about to end. A late or repeated signal must not change the status that tells how.
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)


def _is_on_terminal() -> bool:
    """A launcher gives its ranks pipes, and copies those to its own standard error."""
    process = os.getppid()
    with suppress(OSError, ValueError):
        for _ in range(2):  # there may be a proxy in between
            name, _, rest = Path(f"/proc/{process}/stat").read_text().partition("(")[2].rpartition(")")
            if name.startswith(_LAUNCHERS):
                return os.readlink(f"/proc/{process}/fd/2").startswith(("/dev/pts/", "/dev/tty"))
            process = int(rest.split()[1])
    return sys.stderr.isatty()


def say(text: str) -> None:
    """In one piece, since other ranks may be writing too. A log that cannot be written must not change the status."""
    with suppress(OSError):
        sys.stderr.write(f"distgemm: {text}\n")
        sys.stderr.flush()


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


class Progress:
    """Of one phase. The time left is reckoned from this run alone, whatever an earlier one has done."""

    def __init__(self, style: str, phase: str, total: float, done: float) -> None:
        self._style, self._phase, self._total, self._first = style, phase, total, done
        self._start, self._due, self._is_shown = (
            time.monotonic(),
            float(_QUIET_SECONDS if style != "none" else "inf"),
            False,
        )

    def show(self, done: float) -> None:
        elapsed, is_over = time.monotonic() - self._start, done >= self._total
        if done <= self._first or not (self._is_shown if is_over else elapsed >= self._due):
            return
        left = elapsed * (self._total - done) / (done - self._first)
        figures = f"{int(100 * done / self._total):3}%, {clock(elapsed)} elapsed, {clock(left)} left"
        if self._style == "bar":
            width = max(min(shutil.get_terminal_size().columns - len(self._phase) - len(figures) - 6, 40), 5)
            bar = ("#" * int(width * done / self._total)).ljust(width, "-")
            self._write(f"\r{self._phase} [{bar}] {figures}\x1b[K")
            self._due = elapsed + 0.1
        else:
            self._write(f"distgemm: {self._phase}: {figures}\n")
            self._due = elapsed + min(max(elapsed / 2, 2), _LONGEST_SILENCE)
        self._is_shown = True

    def close(self) -> None:
        if self._is_shown and self._style == "bar":
            self._write("\n")

    def _write(self, text: str) -> None:
        # A log on a full disk, or a terminal that has gone, is no reason to lose the job.
        with suppress(OSError):
            os.write(2, os.fsencode(text))


class Supervisor:
    def __init__(self, team: Team, signals: Signals, style: str) -> None:
        self.team, self._signals = team, signals
        self._style = "none" if team.rank else style
        if self._style == "auto":
            self._style = "bar" if _is_on_terminal() and os.environ.get("TERM") != "dumb" else "lines"
        self.stop_reason: str | None = None  # the same on every rank

    def allgather_checked(self, work: Callable[[], _Value], phase: str) -> list[_Value]:
        """`Team.share`, which also tells every rank of a signal to any."""
        values, received = zip(*self.team.allgather_checked(lambda: (work(), self._signals.received), phase))
        self.stop_reason = self.stop_reason or next(filter(None, received), None)
        return list(values)

    def on_first_rank(self, work: Callable[[], _Value], phase: str) -> _Value:
        value: _Value = self.allgather_checked(lambda: None if self.team.rank else work(), phase)[0]  # type: ignore[assignment]
        return value

    def alone(self, work: Callable[[], _Value], phase: str) -> _Value:
        """This rank's own result of `work`, which does not travel. A failure anywhere is raised everywhere."""
        results: list[_Value] = []
        self.allgather_checked(lambda: results.append(work()), phase)
        return results[0]

    def stop_if_asked(self) -> None:
        if self.stop_reason:
            raise Stopped(self.stop_reason)

    def note(self, text: str) -> None:
        if not self.team.rank:
            say(text)

    @contextmanager
    def progress(self, phase: str, total: float, done: float = 0) -> Iterator[Callable[[float], None]]:
        progress = Progress(self._style, phase, total, done)
        try:
            yield progress.show
        finally:
            progress.close()
