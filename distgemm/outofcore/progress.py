"""A job's notes and progress on standard error: a bar on a terminal, and lines in a log."""

import os
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

STYLES = ("auto", "bar", "lines", "none")
_LAUNCHERS = ("mpirun", "mpiexec", "orterun", "prterun")
_QUIET_SECONDS = 1  # a job that is over by then shows nothing
_LONGEST_SILENCE = 60


def _is_on_terminal() -> bool:
    """Whether standard error ends on a terminal. A launcher gives its ranks pipes, and copies those to its own."""
    process = os.getppid()
    with suppress(OSError, ValueError):
        for _ in range(2):  # there may be a proxy in between
            name, _, rest = Path(f"/proc/{process}/stat").read_text().partition("(")[2].rpartition(")")
            if name.startswith(_LAUNCHERS):
                return os.readlink(f"/proc/{process}/fd/2").startswith(("/dev/pts/", "/dev/tty"))
            process = int(rest.split()[1])
    return sys.stderr.isatty()


def settled_style(style: str) -> str:
    if style != "auto":
        return style
    return "bar" if _is_on_terminal() and os.environ.get("TERM") != "dumb" else "lines"


def say(text: str) -> None:
    """Writes a note in one piece, since other ranks may write too. A failing log must not change the status."""
    with suppress(OSError):
        sys.stderr.write(f"distgemm: {text}\n")
        sys.stderr.flush()


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


class Progress:
    """The progress of one phase. The time left is reckoned from this run alone, whatever an earlier one has done."""

    def __init__(self, style: str, phase: str, total: float, done: float) -> None:
        self._style, self._phase, self._total, self._first = style, phase, total, done
        self._start, self._is_shown = time.monotonic(), False
        self._due = float("inf" if style == "none" else _QUIET_SECONDS)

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
