"""The steps that a job's ranks take together, in which a signal to one of them stops all."""

import signal
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import TypeVar

from distgemm.comm.team import Team
from distgemm.outofcore.progress import Progress, say, settled_style

_Value = TypeVar("_Value")
_SIGNALS = (signal.SIGUSR1, signal.SIGTERM)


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


class Supervisor:
    """Runs a job's collective steps, and shows its notes and progress on the first rank."""

    def __init__(self, team: Team, signals: Signals, style: str) -> None:
        self.team, self._signals = team, signals
        self._style = "none" if team.rank else settled_style(style)
        self.stop_reason: str | None = None  # the same on every rank

    def allgather_checked(self, work: Callable[[], _Value], phase: str) -> list[_Value]:
        """`Team.allgather_checked`, which also tells every rank of a signal to any."""
        values, received = zip(*self.team.allgather_checked(lambda: (work(), self._signals.received), phase))
        self.stop_reason = self.stop_reason or next(filter(None, received), None)
        return list(values)

    def on_first_rank(self, work: Callable[[], _Value], phase: str) -> _Value:
        value: _Value = self.allgather_checked(lambda: None if self.team.rank else work(), phase)[0]  # type: ignore[assignment]
        return value

    def on_each_rank(self, work: Callable[[], _Value], phase: str) -> _Value:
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
        with closing(Progress(self._style, phase, total, done)) as progress:
            yield progress.show
