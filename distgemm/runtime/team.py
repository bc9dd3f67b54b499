"""Agreement between the ranks of a communicator, with a deadline on every wait."""

import os
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from distgemm import errors
from distgemm.errors import CommunicationError, DistGemmError, MemoryLimitError
from distgemm.model.operands import name_ranks

_Value = TypeVar("_Value")
_WORD = 2**64
_abandoned: list[Any] = []  # requests that timed out, and the buffers that MPI may yet write to
_PATIENCE = 0.02  # seconds of polling before a rank that waits for the others starts to sleep


class Team:
    """The ranks of one context. Without MPI, `comm` is None and there is one."""

    def __init__(self, comm: Any, timeout: float) -> None:
        self.timeout = timeout
        self.rank: int = comm.rank if comm else 0
        self.size: int = comm.size if comm else 1
        self.failure: str | None = None  # why the ranks can no longer be trusted to be in step
        self.comm: Any = None
        if self.size > 1:
            from mpi4py import MPI

            self._test_all = MPI.Request.Testall
            self.comm, request = comm.Idup()
            self.wait([request], "the start of a context")
            self._words = np.zeros((2, 4), np.uint64)

    def wait(self, requests: Sequence[Any], phase: str, *, is_data: bool = False, buffers: Any = None) -> None:
        """Polls, and yields the core: a blocking MPI call has no deadline, and starves ranks that share cores.

        mpi4py does not keep every request's buffers alive, so the caller names them.
        """
        if self._test_all(requests):
            return
        start = time.monotonic()
        while not self._test_all(requests):
            waited = time.monotonic() - start
            if waited > self.timeout:
                _abandoned.append((requests, buffers))
                raise self.fail(self.overdue(phase))
            if waited > (1 if is_data else _PATIENCE):
                time.sleep(1e-5 if is_data else min(waited / 50, 0.01))
            else:
                os.sched_yield()

    def overdue(self, phase: str) -> str:
        return (
            f"rank {self.rank} waited {self.timeout:g} s for the other ranks in {phase}; check that every rank "
            "makes this call and is alive, or raise `timeout`"
        )

    def fail(self, reason: str) -> CommunicationError:
        self.failure = self.failure or reason
        return CommunicationError(reason)

    def share(self, work: Callable[[], _Value], phase: str = "planning") -> list[_Value]:
        """Every rank's result of `work`. If it fails anywhere, the same error is raised everywhere."""
        if self.size == 1:
            try:
                return [work()]
            except MemoryError as error:
                raise MemoryLimitError(f"out of memory: {error}") from error
        cause = None
        try:
            message = pickle.dumps((None, work()))
        except Exception as error:
            cause, message = error, pickle.dumps((_describe(error), None))
        outcomes = [pickle.loads(each) for each in self._gather(message, phase)]
        if failure := next((failure for failure, _ in outcomes if failure), None):
            ranks = [rank for rank, (other, _) in enumerate(outcomes) if other == failure]
            where = "" if len(ranks) == self.size else f"{name_ranks(ranks)}: "
            kind: type[DistGemmError] = getattr(errors, failure[0])
            raise kind(where + failure[1]) from (None if isinstance(cause, DistGemmError) else cause)
        return [value for _, value in outcomes]

    def _gather(self, message: bytes, phase: str) -> list[bytes]:
        """Messages are padded to the second longest, and the longest is broadcast: often only one says much.

        MPI_Iallgatherv would do, but mpi4py frees its counts while the request may still need them.
        """
        size, sizes = np.array([len(message)], np.int64), np.zeros(self.size, np.int64)
        self.wait([self.comm.Iallgather(size, sizes)], phase, buffers=(size, sizes))
        longest, width = int(sizes.argmax()), int(np.sort(sizes)[-2])
        mine, everyone = message[:width].ljust(width), bytearray(width * self.size)
        tail = bytearray(message[width:] if self.rank == longest else int(sizes[longest]) - width)
        requests = [self.comm.Iallgather(mine, everyone), *([self.comm.Ibcast(tail, longest)] if tail else [])]
        self.wait(requests, phase, buffers=(mine, everyone, tail))
        messages = [bytes(everyone[rank * width : (rank + 1) * width][:length]) for rank, length in enumerate(sizes)]
        messages[longest] += tail
        return messages

    def add_up(self, values: NDArray[Any], phase: str) -> NDArray[Any]:
        total = np.empty_like(values)
        self.wait([self.comm.Iallreduce(values, total)], phase, is_data=True, buffers=(values, total))
        return total

    def tally(self, own: int, common: int, alarm: bool) -> tuple[tuple[int, int], bool]:
        """One small sum: a key for everyone's `own`, and whether all have one `common` and no alarm."""
        self._words[0] = own % _WORD, own // _WORD, common, alarm
        self.wait([self.comm.Iallreduce(self._words[0], self._words[1])], "the start of a call", buffers=self._words)
        low, high, total, alarms = self._words[1].tolist()
        return (low, high), not alarms and total == common * self.size % _WORD

    def close(self) -> None:
        if self.comm is not None and not self.failure:
            from mpi4py import MPI

            if not MPI.Is_finalized():
                self.comm.Free()
            self.comm = None


def _describe(error: Exception) -> tuple[str, str]:
    if isinstance(error, DistGemmError):
        return type(error).__name__, str(error)
    if isinstance(error, MemoryError):
        return MemoryLimitError.__name__, f"out of memory: {error}"
    return DistGemmError.__name__, f"{type(error).__name__}: {error}"
