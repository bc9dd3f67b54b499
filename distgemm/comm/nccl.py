"""Transfers between device buffers over NCCL.

The communicators are non-blocking: NCCL waits for other ranks on a thread of its own, and the caller's thread polls
under the deadline. So no thread of ours is ever inside NCCL when a communicator has to be aborted.
"""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from nccl.bindings import nccl

from distgemm.backends.protocols import Frame, Launch, WaitCheck
from distgemm.comm.groups import GroupUse
from distgemm.comm.team import Team
from distgemm.errors import UnsupportedError
from distgemm.ir.operations import Collective, Exchange, Queue, Transfer, accesses
from distgemm.problem import elements as el
from distgemm.problem.refs import Ref
from distgemm.quantities import format_bytes

_SUMMED_AS = {
    el.FLOAT16: nccl.DataType.Float16,
    el.BFLOAT16: nccl.DataType.Bfloat16,
    el.FLOAT32: nccl.DataType.Float32,
    el.FLOAT64: nccl.DataType.Float64,
    el.INT32: nccl.DataType.Int32,
}
_BYTES, _SUM = nccl.DataType.Uint8, nccl.RedOp.Sum
_IN_PROGRESS = int(nccl.Result.InProgress)
_ID_TAG = 1
_BUSY_POLLING_SECONDS = 0.005
_START = "the start of NCCL"
_OLDEST_VERSION = 22300  # with ncclCommInitRankScalable, and aborts in a group
_OLDEST_TO_REVOKE = 22807
# Estimates of what NCCL allocates for a communicator, and for each GPU of an NVSwitch node that it sends to.
_COMMUNICATOR_BYTES, _PEER_BYTES, _MOST_PEERS = 512 << 20, 384 << 20, 7


class NcclTransport:
    """Keeps one communicator for each group of ranks that a plan uses, and a few more."""

    name = "nccl"

    def __init__(self, team: Team, shares_gpu: bool, make_room: Callable[[int], int]) -> None:
        """`make_room` tries to have so many bytes free on the device, and returns how many are."""
        self._team, self._everyone = team, tuple(range(team.size))
        self._communicators: dict[tuple[int, ...], Any] = {}
        self._in_graphs: set[tuple[int, ...]] = set()  # groups whose communicator a CUDA graph may hold
        self._use = GroupUse(team)
        self.watch: WaitCheck | None = self._watch if team.size > 1 else None
        self._make_room = make_room
        self._launched: set[tuple[Any, ...]] = set()  # the kinds of transfer for which NCCL has its buffers
        self._free_bytes: int | None = None  # on the device, when NCCL was last about to allocate
        self.device_bytes = _device_bytes(team.size, shares_gpu)
        if shares_gpu:
            # NCCL refuses two ranks on one GPU unless it takes them for separate hosts. It reads these once.
            os.environ["NCCL_HOSTID"] = f"distgemm-{os.getpid()}"
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
        if team.size > 1:
            self._version: int = min(team.allgather_checked(nccl.get_version, "loading NCCL"))
            if self._version < _OLDEST_VERSION:
                raise _too_old(self._version, _OLDEST_VERSION, "distgemm", "use transport='mpi'")

    def connect(self, transfers: Sequence[Transfer]) -> None:
        groups = {each.members for each in transfers if isinstance(each, Collective)}
        if any(self._team.allgather_checked(lambda: any(isinstance(each, Exchange) for each in transfers))):
            groups.add(self._everyone)
        surplus = self._use.surplus(set(self._communicators) - self._in_graphs)

        def join_all() -> None:
            try:
                for members in surplus:
                    self._free(members)
                # Every rank joins its groups in the same order, so none waits for a rank that is waiting for it.
                for members in sorted(groups - set(self._communicators)):
                    self._join(members)
            except nccl.NCCLError as error:
                raise self._failure(_START, error) from None

        self._team.allgather_checked(join_all, _START)

    def _join(self, members: tuple[int, ...]) -> None:
        team = self._team
        self._free_bytes = self._make_room(self.device_bytes)
        identifier = np.zeros(1, nccl.unique_id_dtype).view(np.uint8)
        if team.rank == members[0]:
            identifier[:] = np.frombuffer(bytes(nccl.get_unique_id()), np.uint8)
            requests = [team.comm.Isend(identifier, member, _ID_TAG) for member in members[1:]]
        else:
            requests = [team.comm.Irecv(identifier, members[0], _ID_TAG)]
        team.wait(requests, _START)
        self._communicators[members] = self._start(len(members), members.index(team.rank), bytearray(identifier))
        self._wait_for(self._communicators[members], _START)

    def _start(self, size: int, place: int, identifier: bytearray) -> Any:
        """A communicator that is not ready yet, but can be aborted."""
        config = nccl.Config()
        config.blocking = 0
        return nccl.comm_init_rank_scalable(size, place, 1, identifier, config.ptr)

    def _free(self, members: tuple[int, ...]) -> None:
        """Destroying blocks, so the part of it that waits for other ranks comes first."""
        nccl.comm_finalize(self._communicators[members])
        self._wait_for(self._communicators[members], _START)
        nccl.comm_destroy(self._communicators.pop(members))
        self._launched = {kind for kind in self._launched if kind[0] != members}

    def _wait_for(self, communicator: Any, phase: str) -> None:
        """Waits until NCCL has done the host's part of the latest call. A transfer is then on its stream."""
        start = time.monotonic()
        while (status := nccl.comm_get_async_error(communicator)) == _IN_PROGRESS:
            if (waited := time.monotonic() - start) < _BUSY_POLLING_SECONDS:
                os.sched_yield()
            else:
                self._watch(waited, phase)
                time.sleep(min(waited / 200, 0.005))
        if status:
            raise self._failure(phase, nccl.get_error_string(status))

    def bind(self, transfer: Transfer, queue: Queue) -> Launch:
        phase = transfer.kind if isinstance(transfer, Collective) else "send_recv"
        members = transfer.members if isinstance(transfer, Collective) else self._everyone
        call = _exchange(transfer) if isinstance(transfer, Exchange) else _collective(transfer)
        kind = members, phase, _connections(transfer)

        def launch(frame: Frame) -> None:
            communicator = self._communicators[members]
            if kind not in self._launched:
                self._free_bytes = self._make_room(self.device_bytes)
                self._launched.add(kind)
            try:
                call(frame.addresses, communicator, frame.streams[queue])
                # Whatever is queued next, such as an event or the end of a graph's capture, must follow the transfer.
                self._wait_for(communicator, phase)
            except nccl.NCCLError as error:
                raise self._failure(phase, error) from None

        self._use.add(launch, members)
        return launch

    def keep_for_graphs(self, transfers: Sequence[Transfer]) -> None:
        """Collective. Only revoking ends a graph's transfer after a failure, so an NCCL that cannot is refused."""
        team = self._team
        if team.size > 1 and self._version < _OLDEST_TO_REVOKE and any(team.allgather_checked(lambda: bool(transfers))):
            raise _too_old(self._version, _OLDEST_TO_REVOKE, "a CUDA graph with transfers", "call the plan directly")
        self._in_graphs.update(each.members if isinstance(each, Collective) else self._everyone for each in transfers)

    def _watch(self, waited: float, phase: str = "a transfer over NCCL") -> None:
        """Aborts before it raises, which ends the kernels that the caller's operands would otherwise not outlive."""
        try:
            self._team.watch(waited, phase)
            for communicator in list(self._communicators.values()):
                if (status := nccl.comm_get_async_error(communicator)) and status != _IN_PROGRESS:
                    raise self._failure(phase, nccl.get_error_string(status))
        finally:
            if self._team.failure:
                self.close()

    def _failure(self, phase: str, error: object) -> Exception:
        """NCCL reports a dead peer as an error of the ranks that are alive."""
        remedy = "NCCL_DEBUG=WARN tells why, and transport='mpi' avoids NCCL"
        if self._free_bytes is not None and self._free_bytes < self.device_bytes:
            free, needed = map(format_bytes, (self._free_bytes, self.device_bytes))
            remedy = f"its GPU had only {free} free, and NCCL may need {needed} to connect; {remedy}"
        return self._team.fail_and_ask(f"NCCL failed on rank {self._team.rank} in {phase} ({error})", remedy)

    def close(self) -> None:
        """Destroying lets data that is on its way arrive. Aborting never waits for another rank.

        Both wait for the end of every graph that holds the communicator, so such a one is left to the end of the
        process. After a failure it is revoked, which stops its kernels.
        """
        held, self._communicators = sorted(self._communicators.items()), {}
        communicators = [each for members, each in held if members not in self._in_graphs]
        if self._team.failure:
            for each in (each for members, each in held if members in self._in_graphs):
                with suppress(nccl.NCCLError):
                    nccl.comm_revoke(each, 0)
            _abort(communicators)
        else:
            for communicator in communicators:
                nccl.comm_destroy(communicator)


def _connections(transfer: Transfer) -> int:
    """A hash of the peers and the rough size. NCCL allocates on first use of a peer, or of a size's algorithm."""
    sides = (transfer.sends, transfer.receives) if isinstance(transfer, Exchange) else ()
    largest = max((ref.nbytes for refs in accesses(transfer) for ref in refs), default=0)
    return hash((largest.bit_length(), *(tuple(peer for peer, _ in side) for side in sides)))


def _device_bytes(ranks: int, shares_gpu: bool) -> int:
    """What NCCL may allocate on one GPU. Ranks that share it reach each other through the host."""
    if ranks == 1:
        return 0
    return (
        ranks * _COMMUNICATOR_BYTES if shares_gpu else _COMMUNICATOR_BYTES + min(ranks - 1, _MOST_PEERS) * _PEER_BYTES
    )


def _too_old(version: int, needed: int, user: str, way_round: str) -> UnsupportedError:
    found, wanted = (f"{code // 10000}.{code // 100 % 100}.{code % 100}" for code in (version, needed))
    return UnsupportedError(
        f"{user} needs NCCL {wanted} or newer, but {found} is loaded; install a newer one, or a newer PyTorch if "
        f"that pins it, or {way_round}"
    )


def _abort(communicators: list[Any]) -> None:
    """An abort waits for the device, where another communicator's kernel may be stuck.

    In a group, all kernels are told to quit before that wait. Only NCCL's thread for a call in progress is awaited at
    once, and it too may be waiting for the device, so its communicator comes last.
    """
    in_order = sorted(communicators, key=lambda each: nccl.comm_get_async_error(each) == _IN_PROGRESS)
    nccl.group_start()
    try:
        for communicator in in_order:
            nccl.comm_abort(communicator)
    finally:
        nccl.group_end()


_Call = Callable[[dict[str, int], Any, int], None]


def _exchange(exchange: Exchange) -> _Call:
    messages = [
        (start, ref.buffer, ref.byte_offset, ref.nbytes, peer)
        for start, side in ((nccl.send, exchange.sends), (nccl.recv, exchange.receives))
        for peer, ref in side
    ]

    def call(addresses: dict[str, int], communicator: Any, stream: int) -> None:
        nccl.group_start()
        try:
            for start, buffer, offset, nbytes, peer in messages:
                start(addresses[buffer] + offset, nbytes, _BYTES, peer, communicator, stream)
        finally:
            nccl.group_end()

    return call


def _collective(collective: Collective) -> _Call:
    # A side that a rank lacks is ignored by NCCL, so the other stands in for it.
    send, receive = collective.send or collective.receive, collective.receive or collective.send
    assert send is not None and receive is not None
    piece: Ref = min(send, receive, key=lambda ref: ref.nbytes)
    middle: tuple[int, ...] = piece.nbytes, _BYTES
    if "reduce" in collective.kind:
        real = piece.type.real  # NCCL has no complex type
        middle = piece.nbytes // real.size, _SUMMED_AS[real], _SUM
    if collective.kind in ("broadcast", "reduce"):
        middle += (collective.root,)
    function = getattr(nccl, collective.kind)
    source, source_offset, dest, dest_offset = send.buffer, send.byte_offset, receive.buffer, receive.byte_offset

    def call(addresses: dict[str, int], communicator: Any, stream: int) -> None:
        function(addresses[source] + source_offset, addresses[dest] + dest_offset, *middle, communicator, stream)

    return call
