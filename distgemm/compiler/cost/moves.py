"""The time, traffic and memory of moves, for all ranks at once.

Traffic is exact. Memory is an upper bound, because a rank skips the packing that its strides make needless.
"""

from dataclasses import dataclass

import numpy as np

from distgemm.cluster.machine import Machine
from distgemm.compiler.schedule.moves import Delivery, Move, Reduction, Sharing
from distgemm.ir.operations import BUFFER_ALIGNMENT
from distgemm.layout.distribution import Counts, Distribution, Mask
from distgemm.problem.operands import Operand
from distgemm.problem.precision import addend_type
from distgemm.quantities import round_up

# Copy threads and their first chunks take this long to get going.
_HOST_COPY_LATENCY = 150e-6


@dataclass(frozen=True)
class Target:
    """Where a plan will run."""

    machine: Machine
    nodes: Counts  # each rank's node
    memory_limit: int


class MoveCost:
    """Seconds are those of the slowest rank in each phase."""

    def __init__(self, target: Target) -> None:
        self.target, self.machine = target, target.machine
        # By kind of work: seconds that do not depend on the volume, and seconds that do.
        self.latency = dict.fromkeys(("transfer", "upload", "download"), 0.0)
        self.flow = dict(self.latency)
        self.operations = 0
        self.received: Counts = np.zeros(len(target.nodes), np.int64)
        self.collectives: dict[str, None] = {}
        self.buffers: dict[str, Counts] = {}

    @property
    def workspace(self) -> Counts:
        return sum(self.buffers.values(), np.zeros_like(self.received))

    def include(self, other: "MoveCost", times: int = 1) -> None:
        for kind in self.latency:
            self.latency[kind] += times * other.latency[kind]
            self.flow[kind] += times * other.flow[kind]
        self.operations += times * other.operations
        self.received = self.received + times * other.received
        self.collectives |= other.collectives
        for name, nbytes in other.buffers.items():
            self.hold(name, nbytes)

    def hold(self, name: str, nbytes: Counts, slots: int = 1) -> None:
        nbytes = round_up(nbytes, BUFFER_ALIGNMENT) * slots
        self.buffers[name] = np.maximum(self.buffers[name], nbytes) if name in self.buffers else nbytes

    def copy(self, nbytes: Counts, count: int = 1) -> None:
        if most := int(nbytes.max()):
            self.operations += count
            self.flow["transfer"] += 2 * most / self.machine.memory_bandwidth

    def _transfer(self, kind: str, takers: Mask, load: Counts, hops: Counts | int, far: Mask | bool) -> None:
        if takers.any():
            machine = self.machine
            latency = np.where(far, machine.network_latency, machine.link_latency)
            bandwidth = np.where(far, machine.network_bandwidth, machine.link_bandwidth)
            self.latency["transfer"] += float((latency * hops * takers).max())
            self.flow["transfer"] += float((load / bandwidth * takers).max())
            self.collectives[kind] = None
            self.operations += 1

    def _collective(self, kind: str, sharing: Sharing, takers: Mask, load: Counts, received: Counts) -> None:
        groups, nodes = sharing.whole.groups, self.target.nodes
        far = np.bincount(groups, nodes != nodes[groups])[groups] > 0
        hops = np.ceil(np.log2(sharing.members)).astype(np.int64) * (2 if kind == "all_reduce" else 1)
        self._transfer(kind, takers, load, hops, far)
        self.received = self.received + received * takers

    def _shared(self, sharing: Sharing, itemsize: int, rooted_kind: str, even_kind: str) -> None:
        rooted, whole = sharing.rooted, sharing.whole.sizes * itemsize
        receives = (sharing.shares.sizes > 0) == (rooted_kind == "reduce")
        self._collective(rooted_kind, sharing, rooted, whole, whole * receives)
        pieces = (sharing.members - 1) * sharing.piece * itemsize
        self._collective(even_kind, sharing, (sharing.members > 1) & ~rooted, pieces, pieces)

    def _packing(self, sharing: Sharing, operand: Operand, itemsize: int) -> None:
        """Shares cut along the slowest axis lie in a line already."""
        whole, shares = sharing.whole.lengths, sharing.shares.lengths
        inner = [axis for axis in operand.order if whole[axis].max() > 1][1:]
        scattered = (shares[inner] != whole[inner]).any(axis=0) & (sharing.shares.sizes > 0)
        if scattered.any():
            self.copy(sharing.whole.sizes * itemsize, int(sharing.members.max()))

    def fold(self, fold: Reduction, operand: Operand, itemsize: int, name: str, slots: int = 1) -> None:
        sharing = fold.sharing
        self.hold(name, sharing.padded * itemsize, slots)
        if fold.everywhere:
            load = 2 * (sharing.members - 1) * sharing.whole.sizes // sharing.members * itemsize
            self._collective("all_reduce", sharing, sharing.members > 1, load, load)
        else:
            self._shared(sharing, itemsize, "reduce", "reduce_scatter")
            self._packing(sharing, operand, itemsize)

    def deliver(self, delivery: Delivery, operand: Operand, itemsize: int) -> None:
        if delivery.routes:
            sent = (delivery.start.sizes - delivery.kept) * itemsize
            received = (delivery.end.sizes - delivery.kept) * itemsize
            senders = delivery.start.touching(delivery.end.region(int(received.argmax())))
            receivers = delivery.end.touching(delivery.start.region(int(sent.argmax())))
            nodes = self.target.nodes
            far = bool((nodes[senders] != nodes[received.argmax()]).any()) or bool(
                (nodes[receivers] != nodes[sent.argmax()]).any()
            )
            peers = max(len(senders), len(receivers))
            self._transfer("send_recv", received + sent > 0, np.maximum(sent, received), 1 + peers // 8, far)
            self.received = self.received + received
            self.hold("send", sent)
            self.hold("receive", received)
            self.copy((sent + received) // 2, peers)
        if spread := delivery.spread:
            self._shared(spread, itemsize, "broadcast", "all_gather")
            self.hold("spread", spread.padded * itemsize)
            self._packing(spread, operand, itemsize)

    def _host_copy(self, kind: str, nbytes: Counts) -> None:
        if most := int(nbytes.max()):
            self.operations += 1
            self.latency[kind] += _HOST_COPY_LATENCY
            self.flow[kind] += most / self.machine.host_bandwidth

    def fetch(self, operand: Operand, move: Move, slots: int, has_dest: bool = False) -> None:
        delivery, source, itemsize = move.delivery, operand.distribution, operand.type.size
        offers = source.offers_view(delivery.wanted)
        if operand.on_host.any():
            uploaded = move.read.sizes * operand.stored.size * operand.on_host
            self._host_copy("upload", uploaded)
            self.hold(f"{operand.name}.upload", uploaded, slots)
            offers = np.where(operand.on_host, move.read.offers_view(delivery.wanted), offers)
        if move.fold:
            sum_size = addend_type(operand.stored).size
            self.hold(f"{operand.name}.addends", landing(move.read, move.fold.sharing) * sum_size, slots)
            self.copy(move.read.sizes * sum_size)
            self.fold(move.fold, operand, sum_size, f"{operand.name}.fold", slots)
        self.deliver(delivery, operand, itemsize)
        copies = ~offers | (operand.type is not operand.stored or move.fold is not None)
        self.copy(delivery.kept * itemsize * copies)
        if not has_dest:
            self.hold(f"{operand.name}.work", landing(delivery.wanted, delivery.spread) * itemsize * copies, slots)

    def download(self, result: Operand, wanted: Distribution, slots: int, spread: Sharing | None = None) -> None:
        if result.on_host.any():
            self._host_copy("download", wanted.sizes * result.type.size * result.on_host)
            self.hold("out.download", landing(wanted, spread) * result.type.size * result.on_host, slots)


def landing(region: Distribution, sharing: Sharing | None) -> Counts:
    """The elements of a buffer for `region`, with the padding of a collective that runs in place in it."""
    return np.maximum(region.sizes, sharing.padded) if sharing else region.sizes
