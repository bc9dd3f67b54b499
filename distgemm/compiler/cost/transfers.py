"""The time of one collective, or of one round of sends and receives, on two levels: node and network.

Sizes and counts are numbers, or arrays with one entry for each transfer. `python -m benchmarks.published` holds the
model against measured clusters.
"""

from typing import Any, NamedTuple

import numpy as np

from distgemm.cluster.machine import Machine

# These three describe NCCL, and are the same on every machine.
_HOP = 0.2  # of the link's latency, for each step of a ring inside a kernel that already runs
_LINK_LOSS = 0.4  # among g GPUs of a node, this over g of the link's bandwidth is lost
_PEER_BANDWIDTH = 15e9  # what the few channels to one peer on another node carry
_MESSAGES_AT_ONCE = 8


class TransferTime(NamedTuple):
    """The seconds of a transfer, by how they grow with its bytes."""

    latency: Any  # not at all
    flow: Any  # in proportion: the bytes pass the slower of the two levels
    fill: Any  # as their root: with chunks of the best size, NCCL's pipeline takes about √(latency · flow) to fill

    @property
    def seconds(self) -> Any:
        return self.latency + self.flow + self.fill


def transfer_seconds(machine: Machine, kind: str, nbytes: Any, ranks: Any, nodes: Any = 1) -> Any:
    """The time of a transfer among `ranks` that are spread evenly over `nodes`, without the host's time to queue it.

    `kind` is all_gather, reduce_scatter, all_reduce, broadcast, reduce, all_to_all, or send_recv, in which each rank
    sends to the next. As in nccl-tests, `nbytes` is the size of a rank's larger buffer.
    """
    return transfer_time(machine, kind, nbytes, ranks, nodes).seconds * (ranks > 1)


def transfer_time(machine: Machine, kind: str, nbytes: Any, ranks: Any, nodes: Any) -> TransferTime:
    """`transfer_seconds` in its parts, for two ranks or more."""
    if kind == "send_recv":
        is_near, is_far = ranks > nodes, nodes > 1
        return exchange_time(machine, nbytes * is_near, nbytes * is_far, is_near, is_far)
    if kind == "all_to_all":
        piece, local = nbytes / ranks, ranks / nodes
        return exchange_time(machine, piece * (local - 1), piece * (ranks - local), local - 1, ranks - local)
    if not machine.uses_nccl:
        return _mpi_time(machine, kind, nbytes, ranks, nodes)
    if kind == "all_reduce":
        return _tree_time(machine, nbytes, ranks, nodes)
    kept = {"all_gather": 1 / ranks, "reduce_scatter": 1 / ranks, "broadcast": 0, "reduce": 0}[kind]
    return _ring_time(machine, nbytes * (1 - kept), ranks, nodes)


def exchange_time(machine: Machine, near_bytes: Any, far_bytes: Any, near_peers: Any, far_peers: Any) -> TransferTime:
    """The time in which a rank sends, or receives, so many bytes inside its node and over its own network card."""
    most = _PEER_BANDWIDTH * np.maximum(far_peers, 1) if machine.uses_nccl else np.inf
    bandwidth = np.minimum(machine.network_bandwidth, most)
    flow = np.maximum(_link_seconds(machine, near_bytes, near_peers + 1), far_bytes / bandwidth)
    near_latency = machine.link_latency * (1 + near_peers / _MESSAGES_AT_ONCE)
    far_latency = machine.network_latency * (1 + far_peers / _MESSAGES_AT_ONCE) * (far_peers > 0)
    return _pipelined(machine, np.maximum(near_latency, far_latency), flow)


def _ring_time(machine: Machine, load: Any, ranks: Any, nodes: Any) -> TransferTime:
    """The time of NCCL's rings. One leaves through each member's network card, so those of a node share the load."""
    local = ranks / nodes
    between = load * (nodes > 1) / (local * machine.network_bandwidth)
    latency = _latency(machine, ranks - nodes, nodes - 1)
    return _pipelined(machine, latency, np.maximum(_link_seconds(machine, load, local), between))


def _tree_time(machine: Machine, nbytes: Any, ranks: Any, nodes: Any) -> TransferTime:
    """The time of NCCL's all-reduce. Each node sums its own addends, and trees join the nodes."""
    local = ranks / nodes
    inside = _link_seconds(machine, 2 * nbytes * (1 - 1 / ranks), local)
    if machine.switch_bandwidth:
        inside = np.minimum(inside, nbytes * (1 + 1 / local) / machine.switch_bandwidth)
    between = 2 * nbytes * (1 - 1 / nodes) / (local * machine.network_bandwidth)
    latency = _latency(machine, 2 * (local - 1), 2 * np.ceil(np.log2(nodes)))
    return _pipelined(machine, latency, np.maximum(inside, between))


def _mpi_time(machine: Machine, kind: str, nbytes: Any, ranks: Any, nodes: Any) -> TransferTime:
    """The time of the MPI transport, which broadcasts down a binomial tree and otherwise swaps pieces directly."""
    if kind == "broadcast":
        near, far = exchange_time(machine, nbytes, 0, 1, 0), exchange_time(machine, 0, nbytes, 0, 1)
        near_rounds, far_rounds = np.ceil(np.log2(ranks / nodes)), np.ceil(np.log2(nodes))
        return TransferTime(*(near_rounds * x + far_rounds * y for x, y in zip(near, far)))
    rounds = {"all_gather": 1, "reduce_scatter": 1, "all_reduce": 2, "reduce": 2}[kind]
    latency, flow, fill = transfer_time(machine, "all_to_all", nbytes, ranks, nodes)
    # No member ends before it has heard from all, which is never faster than down a tree.
    latency = np.maximum(latency, machine.link_latency * np.ceil(np.log2(ranks)))
    return TransferTime(rounds * latency, rounds * flow, fill)


def _link_seconds(machine: Machine, load: Any, local: Any) -> Any:
    """The time in which `load` bytes pass each of `local` ranks of a node."""
    efficiency = 1 - _LINK_LOSS / local * machine.uses_nccl
    return load * (local > 1) / (efficiency * machine.link_bandwidth)


def _latency(machine: Machine, link_steps: Any, network_steps: Any) -> Any:
    """Each level that is used takes its latency to start, and then a time for each step."""
    network = machine.network_latency * (1 + network_steps) * (network_steps > 0)
    return machine.link_latency * (1 + _HOP * link_steps) + network


def _pipelined(machine: Machine, latency: Any, flow: Any) -> TransferTime:
    return TransferTime(latency, flow, np.sqrt(latency * flow) * machine.uses_nccl)
