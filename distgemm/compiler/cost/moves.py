"""The time, traffic and memory of moves, for all ranks at once.

Traffic is exact. Memory is an upper bound, because a rank skips the packing that its strides make needless.
"""

import numpy as np

from distgemm.compiler.cost.transfers import TransferTime, exchange_time, transfer_time
from distgemm.compiler.schedule.moves import Delivery, Move, Reduction, Shares
from distgemm.compiler.target import Target
from distgemm.ir.buffers import BufferId, Use
from distgemm.ir.operations import BUFFER_ALIGNMENT
from distgemm.layout.distribution import Counts, Distribution, Mask
from distgemm.problem.operands import Operand
from distgemm.problem.precision import addend_type
from distgemm.quantities import round_up

# Copy threads and their first chunks take this long to get going.
_HOST_COPY_LATENCY = 150e-6


class MoveCost:
    """The cost of some moves. Seconds are those of the slowest rank in each phase."""

    def __init__(self, target: Target) -> None:
        self.target, self.machine = target, target.machine
        # By kind of work: seconds that do not depend on the volume, and seconds that do.
        self.latency = dict.fromkeys(("transfer", "upload", "download"), 0.0)
        self.flow = dict(self.latency)
        self.fill = dict(self.latency)  # and seconds that grow as its root
        self.operations = 0
        self.transfers = 0  # those of the operations that go between ranks
        self.received: Counts = np.zeros(len(target.nodes), np.int64)
        self.collectives: dict[str, None] = {}
        self.buffers: dict[BufferId, Counts] = {}

    @property
    def workspace(self) -> Counts:
        return sum(self.buffers.values(), np.zeros_like(self.received))

    def include(self, other: "MoveCost", times: int = 1) -> None:
        for kind in self.latency:
            self.latency[kind] += times * other.latency[kind]
            self.flow[kind] += times * other.flow[kind]
            self.fill[kind] += times * other.fill[kind]
        self.operations += times * other.operations
        self.transfers += times * other.transfers
        self.received = self.received + times * other.received
        self.collectives |= other.collectives
        for buffer, nbytes in other.buffers.items():
            self.hold(buffer, nbytes)

    def holds(self, use: Use) -> bool:
        return any(buffer.use is use for buffer in self.buffers)

    def hold(self, buffer: BufferId, nbytes: Counts, slots: int = 1) -> None:
        nbytes = round_up(nbytes, BUFFER_ALIGNMENT) * slots
        self.buffers[buffer] = np.maximum(self.buffers[buffer], nbytes) if buffer in self.buffers else nbytes

    def copy(self, nbytes: Counts, count: int = 1) -> None:
        if most := int(nbytes.max()):
            self.operations += count
            self.flow["transfer"] += 2 * most / self.machine.memory_bandwidth

    def _transfer(self, kind: str, times: TransferTime) -> None:
        """Adds the slowest of some transfers that run side by side."""
        latency, flow, fill = (float(part[times.seconds.argmax()]) for part in times)
        self.latency["transfer"] += latency
        self.flow["transfer"] += flow
        self.fill["transfer"] += fill
        self.collectives[kind] = None
        self.operations += 1
        self.transfers += 1

    def _collective(self, kind: str, shares: Shares, takers: Mask, nbytes: Counts, received: Counts) -> None:
        if takers.any():
            groups, members = shares.whole.groups, shares.members[takers]
            nodes = _node_counts(groups, self.target.nodes)[takers]
            self._transfer(kind, transfer_time(self.machine, kind, nbytes[takers], members, nodes))
            self.received = self.received + received * takers

    def _shared(self, shares: Shares, itemsize: int, rooted_kind: str, even_kind: str) -> None:
        rooted, whole = shares.rooted, shares.whole.sizes * itemsize
        receives = (shares.parts.sizes > 0) == (rooted_kind == "reduce")
        self._collective(rooted_kind, shares, rooted, whole, whole * receives)
        members, piece = shares.members, shares.largest * itemsize
        self._collective(even_kind, shares, (members > 1) & ~rooted, members * piece, (members - 1) * piece)

    def _route(self, delivery: Delivery, sent: Counts, received: Counts, itemsize: int) -> int:
        """Adds the time of the busiest senders and receivers, and returns the most peers that one of them has."""
        nodes, loads = self.target.nodes, []
        for own, others, nbytes in ((delivery.start, delivery.end, sent), (delivery.end, delivery.start, received)):
            # Of equally busy ranks, one may stay inside its node while another does not.
            busiest = np.flatnonzero(nbytes == nbytes.max())
            for rank in {busiest[0], busiest[-1]} if nodes.any() else busiest[:1]:
                messages = others.shared_with(own.region(rank)) * float(itemsize)
                messages[rank] = 0
                near, far = messages[nodes == nodes[rank]], messages[nodes != nodes[rank]]
                loads.append((near.sum(), far.sum(), np.count_nonzero(near), np.count_nonzero(far)))
        near_bytes, far_bytes, near_peers, far_peers = np.array(loads).T
        self._transfer("send_recv", exchange_time(self.machine, near_bytes, far_bytes, near_peers, far_peers))
        return int((near_peers + far_peers).max())

    def _packing(self, shares: Shares, operand: Operand, itemsize: int) -> None:
        """Shares cut along the slowest axis lie in a line already."""
        whole, parts = shares.whole.lengths, shares.parts.lengths
        inner = [axis for axis in operand.order if whole[axis].max() > 1][1:]
        scattered = (parts[inner] != whole[inner]).any(axis=0) & (shares.parts.sizes > 0)
        if scattered.any():
            self.copy(shares.whole.sizes * itemsize, int(shares.members.max()))

    def reduce(self, reduction: Reduction, operand: Operand, itemsize: int, buffer: BufferId, slots: int = 1) -> None:
        shares = reduction.shares
        self.hold(buffer, shares.padded * itemsize, slots)
        if reduction.everywhere:
            whole = shares.whole.sizes
            received = 2 * (shares.members - 1) * whole // shares.members * itemsize
            self._collective("all_reduce", shares, shares.members > 1, whole * itemsize, received)
        else:
            self._shared(shares, itemsize, "reduce", "reduce_scatter")
            self._packing(shares, operand, itemsize)

    def deliver(self, delivery: Delivery, operand: Operand, itemsize: int) -> None:
        if delivery.routes:
            sent = (delivery.start.sizes - delivery.kept) * itemsize
            received = (delivery.end.sizes - delivery.kept) * itemsize
            peers = self._route(delivery, sent, received, itemsize)
            self.received = self.received + received
            self.hold(BufferId(Use.SEND), sent)
            self.hold(BufferId(Use.RECEIVE), received)
            self.copy((sent + received) // 2, peers + 1)
        if replication := delivery.replication:
            self._shared(replication, itemsize, "broadcast", "all_gather")
            self.hold(BufferId(Use.GATHER), replication.padded * itemsize)
            self._packing(replication, operand, itemsize)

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
            self.hold(BufferId(Use.UPLOAD, operand.name), uploaded, slots)
            offers = np.where(operand.on_host, move.read.offers_view(delivery.wanted), offers)
        if move.reduction:
            sum_size = addend_type(operand.stored).size
            self.hold(
                BufferId(Use.ADDENDS, operand.name), padded_elements(move.read, move.reduction.shares) * sum_size, slots
            )
            self.copy(move.read.sizes * sum_size)
            self.reduce(move.reduction, operand, sum_size, BufferId(Use.REDUCE, operand.name), slots)
        self.deliver(delivery, operand, itemsize)
        copies = ~offers | (operand.type is not operand.stored or move.reduction is not None)
        self.copy(delivery.kept * itemsize * copies)
        if not has_dest:
            self.hold(
                BufferId(Use.TILE, operand.name),
                padded_elements(delivery.wanted, delivery.replication) * itemsize * copies,
                slots,
            )

    def download(self, result: Operand, wanted: Distribution, slots: int, replication: Shares | None = None) -> None:
        if result.on_host.any():
            self._host_copy("download", wanted.sizes * result.type.size * result.on_host)
            self.hold(
                BufferId(Use.DOWNLOAD, result.name),
                padded_elements(wanted, replication) * result.type.size * result.on_host,
                slots,
            )

    def keep_other_triangle(self, result: Operand, delivery: Delivery, slots: int, is_in_place: bool) -> None:
        """A chunk is put together beside the result, and one that is no view on the device is loaded first."""
        wanted, itemsize = delivery.wanted, result.type.size
        is_loaded = result.on_host | ~result.distribution.offers_view(wanted)
        self.hold(BufferId(Use.DOWNLOAD, result.name), wanted.sizes * itemsize * is_loaded, slots)
        self._host_copy("upload", wanted.sizes * itemsize * result.on_host)
        if not is_in_place:
            self.hold(
                BufferId(Use.UNMASKED, result.name), padded_elements(wanted, delivery.replication) * itemsize, slots
            )
            self.copy(wanted.sizes * itemsize, int(wanted.lengths[-2:].min(axis=0).max()).bit_length())


def _node_counts(groups: Counts, nodes: Counts) -> Counts:
    """For each rank, the number of nodes over which its group is spread."""
    if not nodes.any():
        return np.ones_like(groups)
    width = int(nodes.max()) + 1
    return np.bincount(np.unique(groups * width + nodes) // width)[groups]


def padded_elements(region: Distribution, shares: Shares | None) -> Counts:
    """The elements of a buffer for `region`, with the padding of a collective that runs in place in it."""
    return np.maximum(region.sizes, shares.padded) if shares else region.sizes
