"""Transfers between host buffers over MPI.

Collectives are built from non-blocking sends and receives. MPI's own would need a communicator for
each group, allocate temporaries outside the memory limit, lack the half types, and not promise every
rank the same bits.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from distgemm.backends.host import Array, array_maker
from distgemm.backends.protocols import Frame, Launch, WaitCheck
from distgemm.comm.team import Team
from distgemm.ir.operations import Collective, Exchange, Queue, Transfer
from distgemm.problem.refs import Ref

MESSAGE_BYTES = 1 << 30  # some MPI libraries refuse counts from 2³¹ on
_INBOX_BYTES = 1 << 20  # small enough that arriving addends are still in cache when they are added
_DATA_TAG = 0
Messages = Iterable[tuple[int, Array]]


class MpiTransport:
    name = "mpi"
    watch: WaitCheck | None = None

    def __init__(self, team: Team) -> None:
        self._team = team
        self._inbox = np.empty(max(_INBOX_BYTES, 16 * team.size) if team.size > 1 else 0, np.uint8)

    def connect(self, transfers: Sequence[Transfer]) -> None:
        pass

    def keep_for_graphs(self, transfers: Sequence[Transfer]) -> None:
        pass

    def close(self) -> None:
        pass

    def bind(self, transfer: Transfer, queue: Queue) -> Launch:
        def maker(ref: Ref | None) -> Any:
            make = ref and array_maker(ref.view, ref.type)
            return lambda frame: make(frame.addresses[ref.buffer]) if ref and make else None

        if isinstance(transfer, Exchange):
            sides = [[(peer, maker(ref)) for peer, ref in side] for side in (transfer.sends, transfer.receives)]

            def exchange(frame: Frame) -> None:
                sends, receives = ([(peer, make(frame)) for peer, make in side] for side in sides)
                self._exchange(sends, receives, "send_recv")

            return exchange
        run, send, receive = getattr(self, f"_{transfer.kind}"), maker(transfer.send), maker(transfer.receive)
        return lambda frame: run(transfer, send(frame), receive(frame))

    def _exchange(self, sends: Messages, receives: Messages, phase: str) -> None:
        team, comm = self._team, self._team.comm
        incoming: list[Any] = []
        outgoing: list[Any] = []
        try:
            for start, messages, requests in ((comm.Irecv, receives, incoming), (comm.Isend, sends, outgoing)):
                for peer, array in messages:
                    data = array.view(np.uint8)
                    for i in range(0, len(data), MESSAGE_BYTES):
                        requests.append(start(data[i : i + MESSAGE_BYTES], peer, _DATA_TAG))
            team.wait(incoming + outgoing, phase, is_data=True)
        except BaseException as error:
            for request in filter(None, incoming):
                with suppress(team.mpi_error):
                    request.Cancel()  # or a rank that comes late would write to the caller's array
            if isinstance(error, team.mpi_error):
                raise team.ended_by(error, phase) from None
            raise

    def _peers(self, members: tuple[int, ...]) -> tuple[int, list[int]]:
        """This rank's place, and the others' from the next one round, so that not all start on one peer."""
        place = members.index(self._team.rank)
        return place, [(place + step) % len(members) for step in range(1, len(members))]

    def _spread(self, group: Collective, pieces: Sequence[Array]) -> None:
        place, others = self._peers(group.members)
        sends = [(group.members[other], pieces[place]) for other in others]
        self._exchange(sends, [(group.members[other], pieces[other]) for other in others], group.kind)

    def _sum_pieces(self, group: Collective, pieces: Sequence[Array], total: Array) -> None:
        """Adds every member's addend of this rank's piece into `total`, which may be that piece."""
        place, others = self._peers(group.members)
        inbox = self._inbox[: len(self._inbox) // 16 * 16].view(total.dtype)
        chunk = len(inbox) // len(others)
        for start in range(0, max(map(len, pieces)), chunk):
            part = slice(start, start + chunk)
            sums, length = pieces[place][part], len(pieces[place][part])
            arrivals = [inbox[i * chunk : i * chunk + length] for i in range(len(others))]
            peers = [group.members[other] for other in others]
            self._exchange(zip(peers, (pieces[other][part] for other in others)), zip(peers, arrivals), group.kind)
            with np.errstate(all="ignore"):
                for addend in arrivals:
                    sums = np.add(sums, addend, out=total[part])

    def _all_gather(self, group: Collective, send: Array, receive: Array) -> None:
        pieces = np.split(receive, len(group.members))
        pieces[group.members.index(self._team.rank)][:] = send
        self._spread(group, pieces)

    def _reduce_scatter(self, group: Collective, send: Array, receive: Array) -> None:
        self._sum_pieces(group, np.split(send, len(group.members)), receive)

    def _all_reduce(self, group: Collective, send: Array, receive: Array) -> None:
        totals = np.array_split(receive, len(group.members))
        self._sum_pieces(group, np.array_split(send, len(totals)), totals[group.members.index(self._team.rank)])
        self._spread(group, totals)

    def _reduce(self, group: Collective, send: Array, receive: Array | None) -> None:
        """Away from the root, `send` is overwritten."""
        place, others = self._peers(group.members)
        pieces = np.array_split(send, len(group.members))
        totals = pieces if receive is None else np.array_split(receive, len(pieces))
        self._sum_pieces(group, pieces, totals[place])
        if receive is None:
            self._exchange([(group.members[group.root], totals[place])], [], group.kind)
        else:
            self._exchange([], [(group.members[other], totals[other]) for other in others], group.kind)

    def _broadcast(self, group: Collective, send: Array | None, receive: Array | None) -> None:
        """A binomial tree: the members that have the data double in each round."""
        data = receive if send is None else send
        assert data is not None
        members = group.members[group.root :] + group.members[: group.root]
        place, reach = members.index(self._team.rank), 1
        while reach < len(members):
            if place < reach and place + reach < len(members):
                self._exchange([(members[place + reach], data)], [], group.kind)
            elif reach <= place < 2 * reach:
                self._exchange([], [(members[place - reach], data)], group.kind)
            reach *= 2
