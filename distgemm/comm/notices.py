"""Messages by which a rank tells the others that it has failed or left, so that none waits for the timeout.

A rank that fails tells everyone, and each that hears it does the same, so those that stay silent can be named.
A rank that leaves in good order tells only the next one, which keeps the usual case at one message a rank.
"""

import struct
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import IntEnum
from typing import Any, NamedTuple

ANSWER_SECONDS = 1.0  # a rank that waits in distgemm answers within milliseconds
_HEADER, _TEXT_BYTES = struct.Struct("=BQ"), 900  # short enough that MPI sends it without waiting for the receiver
_ODD_TAG, _LEAST_TAG_LIMIT = 0x64676D66, 32767  # a tag that no caller's program is likely to use


class Kind(IntEnum):
    FAILED = 0  # the text is the cause, on whichever rank it arose
    ASKING = 1  # the text is a symptom, such as a timeout, and the sender wants to know who is alive
    LEFT = 2  # in good order
    GONE = 3  # has left, and no longer listens for the previous rank's leaving
    EXITING = 4  # after a failure


DEPARTURES = Kind.LEFT, Kind.GONE


class Notice(NamedTuple):
    kind: Kind
    steps: int  # the collectives that the sender has begun
    text: str


class Notices:
    """One receive is always posted, because a probe may miss a message that has already arrived."""

    def __init__(self, comm: Any) -> None:
        from mpi4py import MPI

        self._mpi, self._comm, self.rank, self.size = MPI, comm, comm.rank, comm.size
        self._tag = _ODD_TAG % (MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or _LEAST_TAG_LIMIT)
        self._inbox, self._status = bytearray(_HEADER.size + _TEXT_BYTES), MPI.Status()
        self._receive = comm.Irecv(self._inbox, MPI.ANY_SOURCE, self._tag)
        self._sends: list[Any] = []
        self._last_word: Any = None
        self.heard: dict[int, Notice] = {}  # the latest from each rank

    def listen(self) -> bool:
        """Whether there is news."""
        has_news = False
        while self._comm and self._receive.Test(self._status):
            kind, steps = _HEADER.unpack_from(self._inbox)
            text = self._inbox[_HEADER.size : self._status.count].decode(errors="replace")
            self.heard[self._status.source], has_news = Notice(Kind(kind), steps, text), True
            self._receive = self._comm.Irecv(self._inbox, self._mpi.ANY_SOURCE, self._tag)
        return has_news

    def _send(self, notice: Notice, ranks: Iterable[int]) -> None:
        message = _packed(notice)
        for rank in ranks:
            with suppress(self._mpi.Exception):  # that rank is dead
                self._sends.append(self._comm.Isend(message, rank, self._tag))

    def tell_all(self, notice: Notice) -> None:
        self._send(notice, (rank for rank in range(self.size) if rank != self.rank))
        # A message may not leave before MPI is called again, and the caller may be away for long.
        self.listen_until(lambda: self._mpi.Request.Testall(self._sends))

    def listen_until(self, is_enough: Callable[[], bool], seconds: float = ANSWER_SECONDS) -> None:
        """Gives up after `seconds` without news."""
        latest = time.monotonic()
        with suppress(self._mpi.Exception):
            while True:
                if self.listen():
                    latest = time.monotonic()
                if is_enough() or time.monotonic() - latest > seconds:
                    return
                time.sleep(0.002)

    def silent_ranks(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank and rank not in self.heard]

    def stop(self) -> None:
        self._receive.Cancel()
        self._receive.Wait()

    def leave(self, notice: Notice) -> None:
        """The receive stays posted for the previous rank's notice: unread, it could turn up in a later communicator."""
        previous, following = (self.rank - 1) % self.size, (self.rank + 1) % self.size
        self.listen()
        if following not in self.heard or self.heard[following].kind is not Kind.GONE:
            self._send(notice, [following])
        if previous in self.heard:
            self.stop()
        else:
            # Made now, because the communicator is about to be freed.
            self._last_word = self._comm.Send_init(_packed(notice._replace(kind=Kind.GONE)), previous, self._tag)
        self._comm = None

    def is_settled(self) -> bool:
        """After `leave`: whether MPI has done with this object."""
        is_settled: bool = self._mpi.Request.Testall([self._receive, *self._sends])
        if is_settled and self._last_word:
            self._last_word.Free()
        return is_settled

    def detach(self) -> None:
        """Before MPI_Finalize, where some libraries warn of receives and messages that are left over.

        The caller keeps this object alive.
        """
        if self._receive and not self._receive.Test():
            self._last_word.Start()
            self.stop()
        for request in filter(None, (self._last_word, *self._sends)):
            request.Free()


def _packed(notice: Notice) -> bytes:
    return _HEADER.pack(notice.kind, notice.steps) + notice.text.encode(errors="replace")[:_TEXT_BYTES]
