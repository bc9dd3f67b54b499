"""Agreement between the ranks of a communicator, with a deadline on every wait."""

import hashlib
import os
import pickle
import struct
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from distgemm import errors
from distgemm.comm import lifetime
from distgemm.comm.notices import DEPARTURES, Kind, Notice, Notices
from distgemm.errors import ArgumentError, CommunicationError, DistGemmError, MemoryLimitError
from distgemm.problem.operands import name_ranks

_Value = TypeVar("_Value")
_DIGEST_ONES = (1 << 128) - 1
_PATIENCE = 0.02  # seconds of polling before a rank that waits for the others starts to sleep
_FAILURES = Kind.FAILED, Kind.EXITING
_THEN = "\0"  # between a symptom and its remedy in a notice
_USUAL_REMEDY = "check that every rank makes this call and is alive, or raise `timeout`"


class Team:
    """The ranks of one context. Without MPI, `comm` is None and there is one."""

    def __init__(self, comm: Any, timeout: float) -> None:
        self.timeout = timeout
        self.rank: int = comm.rank if comm else 0
        self.size: int = comm.size if comm else 1
        self.failure: str | None = None  # why the ranks can no longer be trusted to be in step
        self.comm: Any = None
        self._steps = 0  # the collectives that this rank has begun
        if self.size > 1:
            from mpi4py import MPI

            self._test_all, self.mpi_error = MPI.Request.Testall, MPI.Exception
            self._word, self._and = MPI.UINT64_T, MPI.BAND
            # Until the team has a communicator of its own, only the caller's can tell who is absent.
            self._notices = Notices(comm)
            self.comm = self._duplicate(comm)
            self.watch(0, "the start of a context")
            self._notices.stop()
            self.comm.Set_errhandler(MPI.ERRORS_RETURN)
            self._notices = Notices(self.comm)

    def _duplicate(self, comm: Any) -> Any:
        """MPI runs out of communicators on all ranks together, and goes on working, so that is no failure."""
        try:
            duplicate, request = comm.Idup()
            self._poll([request], "the start of a context", is_data=False)
        except self.mpi_error as error:
            self._notices.stop()
            raise CommunicationError(
                f"MPI gives no further communicator ({str(error).splitlines()[0]}). Each open context holds one, so "
                "close contexts when they are done, with close() or a `with` block"
            ) from None
        except BaseException as error:
            self.give_up(error, "the start of a context")
            raise
        return duplicate

    def wait(self, requests: Sequence[Any], phase: str, *, is_data: bool = False, buffers: Any = None) -> None:
        """Polls, and yields the core: a blocking MPI call has no deadline, and starves ranks that share cores.

        mpi4py does not keep every request's buffers alive, so the caller names them.
        """
        try:
            if not self._test_all(requests):
                self._poll(requests, phase, is_data)
            if is_data:
                self.watch(0, phase)  # a sender that has given up may have reused its buffer
        except BaseException as error:
            lifetime.keep(requests, buffers)
            raise self.ended_by(error, phase) from None

    def _poll(self, requests: Sequence[Any], phase: str, is_data: bool) -> None:
        start = time.monotonic()
        while not self._test_all(requests):
            waited = time.monotonic() - start
            if waited > _PATIENCE:
                self.watch(waited, phase)
            if waited > (1 if is_data else _PATIENCE):
                time.sleep(1e-5 if is_data else min(waited / 50, 0.01))
            else:
                os.sched_yield()

    def ended_by(self, error: BaseException, phase: str) -> BaseException:
        """Fails the team, and returns what to raise."""
        if isinstance(error, self.mpi_error):
            return self.fail_and_ask(f"MPI failed on rank {self.rank} in {phase} ({error})", "see the launcher's log")
        self.give_up(error, phase)
        return error

    def watch(self, waited: float, phase: str) -> None:
        """Ends a wait if another rank has failed or left, or if the time is up."""
        if self.failure:
            raise self.refusal()
        if self._notices.listen() or self._notices.heard:
            if cause := self._cause() or self._departure():
                self.fail(cause)
                raise CommunicationError(f"{cause}; rank {self.rank} gave up in {phase}")
            for kind, _, text in list(self._notices.heard.values()):
                if kind is Kind.ASKING:
                    raise self.fail_and_ask(*text.split(_THEN, 1))
        if waited > self.timeout:
            raise self.fail_and_ask(f"rank {self.rank} waited {self.timeout:g} s for the other ranks in {phase}")

    def _cause(self) -> str | None:
        return next((each.text for each in self._notices.heard.values() if each.kind in _FAILURES), None)

    def _departure(self) -> str | None:
        """A rank may leave while the others finish a step that it has done its part in."""
        heard = self._notices.heard.values()
        return next((each.text for each in heard if each.kind in DEPARTURES and each.steps < self._steps), None)

    def fail_and_ask(self, symptom: str, remedy: str = _USUAL_REMEDY) -> CommunicationError:
        """Fails the team for a fault that may lie with another rank, and names those that do not answer."""
        notices = self._notices
        notices.tell_all(Notice(Kind.ASKING, self._steps, symptom + _THEN + remedy))
        notices.listen_until(lambda: len(notices.heard) == self.size - 1 or self._cause() is not None)
        silent = notices.silent_ranks()
        verdict = self._departure() or (f"{name_ranks(silent)} did not answer" if silent else "every rank is alive")
        return self.fail(self._cause() or f"{symptom}, and {verdict}; {remedy}")

    def fail(self, reason: str) -> CommunicationError:
        """Ends the team's use on every rank. The process will exit through MPI_Abort."""
        if not self.failure:
            self.failure = reason
            lifetime.note_failure(self._notices, reason)
            self._notices.tell_all(Notice(Kind.FAILED, self._steps, reason))
        return CommunicationError(reason)

    def give_up(self, error: BaseException, phase: str) -> None:
        """To be called when this rank alone leaves something that the ranks do together."""
        self.fail(f"rank {self.rank} failed in {phase} ({_summary(error)})")

    def refusal(self) -> CommunicationError:
        return CommunicationError(f"the context failed earlier and cannot be used: {self.failure}")

    def _begin(self) -> Any:
        """The communicator, for one more step."""
        if self.failure:
            raise self.refusal()
        if self.comm is None:
            raise ArgumentError("the context is closed; open another")
        self._steps += 1
        return self.comm

    def allgather_checked(self, work: Callable[[], _Value], phase: str = "planning") -> list[_Value]:
        """Every rank's result of `work`. If it fails anywhere, the same error is raised everywhere."""
        if self.size == 1:
            try:
                return [work()]
            except MemoryError as error:
                raise MemoryLimitError(f"out of memory: {error}") from error
        cause = None
        try:
            message = pickle.dumps((None, work()))
        except BaseException as error:
            if self.failure or not isinstance(error, Exception):
                self.give_up(error, phase)
                raise
            cause, message = error, pickle.dumps((_describe(error), None))
        outcomes = [pickle.loads(each) for each in self._gather(message, phase)]
        if failure := next((failure for failure, _ in outcomes if failure), None):
            ranks = [rank for rank, (other, _) in enumerate(outcomes) if other == failure]
            where = "" if len(ranks) == self.size else f"{name_ranks(ranks)}: "
            kind: type[DistGemmError] = getattr(errors, failure[0])
            raise kind(where + failure[1]) from (None if isinstance(cause, DistGemmError) else cause)
        return [value for _, value in outcomes]

    def on_first_rank(self, work: Callable[[], _Value]) -> _Value:
        """Rank 0's result of `work`, or its error, on every rank."""
        result: _Value = self.allgather_checked(lambda: work() if self.rank == 0 else None)[0]  # type: ignore[assignment]
        return result

    def _gather(self, message: bytes, phase: str) -> list[bytes]:
        """Messages are padded to the second longest, and the longest is broadcast: often only one says much.

        MPI_Iallgatherv would do, but mpi4py frees its counts while the request may still need them.
        """
        size, sizes = np.array([len(message)], np.int64), np.zeros(self.size, np.int64)
        self.wait([self._begin().Iallgather(size, sizes)], phase, buffers=(size, sizes))
        longest, width = int(sizes.argmax()), int(np.sort(sizes)[-2])
        mine, everyone = message[:width].ljust(width), bytearray(width * self.size)
        tail = bytearray(message[width:] if self.rank == longest else int(sizes[longest]) - width)
        requests = [self.comm.Iallgather(mine, everyone), *([self.comm.Ibcast(tail, longest)] if tail else [])]
        self.wait(requests, phase, buffers=(mine, everyone, tail))
        messages = [bytes(everyone[rank * width : (rank + 1) * width][:length]) for rank, length in enumerate(sizes)]
        messages[longest] += tail
        return messages

    def add_up(self, values: NDArray[Any], phase: str) -> NDArray[Any]:
        return self._combine(values, "SUM", phase)

    def largest(self, values: NDArray[Any], phase: str) -> NDArray[Any]:
        return self._combine(values, "MAX", phase)

    def _combine(self, values: NDArray[Any], operation: str, phase: str) -> NDArray[Any]:
        from mpi4py import MPI

        total = np.empty_like(values)
        request = self._begin().Iallreduce(values, total, getattr(MPI, operation))
        self.wait([request], phase, is_data=True, buffers=(values, total))
        return total

    def intersect(self, bits: int, nbytes: int, phase: str) -> int:
        """The bitwise AND of all ranks' bits. `nbytes` is a multiple of 8."""
        if self.size == 1:
            return bits
        mine, combined = bits.to_bytes(nbytes, "little"), bytearray(nbytes)
        request = self._begin().Iallreduce([mine, self._word], [combined, self._word], self._and)
        self.wait([request], phase, buffers=(mine, combined))
        return int.from_bytes(combined, "little")

    def all_same(self, words: Sequence[int], phase: str) -> bool:
        """Whether every rank has the same few 64-bit words. A bit of their digests that differs is 0 in both ANDs."""
        packed = struct.pack(f"{len(words)}Q", *words)
        bits = int.from_bytes(hashlib.blake2b(packed, digest_size=16).digest())
        combined = self.intersect(bits << 128 | bits ^ _DIGEST_ONES, 32, phase)
        return (combined | combined >> 128) & _DIGEST_ONES == _DIGEST_ONES

    def check(self, work: Callable[[], _Value], phase: str = "planning") -> _Value:
        """This rank's result of `work`. Any rank's error is raised on all, for one short message."""
        if self.size == 1:
            return self.allgather_checked(work)[0]
        try:
            result = work()
        except BaseException as error:
            if self.failure or not isinstance(error, Exception):
                self.give_up(error, phase)
                raise
            self.intersect(0, 8, phase)
            self.allgather_checked(partial(_raise, error), phase)
            raise
        if not self.intersect(1, 8, phase):
            self.allgather_checked(lambda: None, phase)
        return result

    def close(self, error: BaseException | None = None) -> None:
        """`error` is why this rank leaves, for any rank that goes on to wait for it."""
        if self.comm is not None and not self.failure:
            from mpi4py import MPI

            if not MPI.Is_finalized():
                how = "closed the context or exited" if error is None else f"left the context ({_summary(error)})"
                self._notices.leave(Notice(Kind.LEFT, self._steps, f"rank {self.rank} {how}"))
                lifetime.note_leaving(self._notices)
                self.comm.Free()
            self.comm = None


def _raise(error: Exception) -> None:
    raise error


def _describe(error: Exception) -> tuple[str, str]:
    if isinstance(error, DistGemmError):
        return type(error).__name__, str(error)
    if isinstance(error, MemoryError):
        return MemoryLimitError.__name__, f"out of memory: {error}"
    return DistGemmError.__name__, _summary(error)


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
