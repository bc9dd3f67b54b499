"""How an array gets from one distribution to another, decided for all ranks at once.

A move has three phases, each absent when idle: addends are reduced to shares, shares are routed to other ranks, and
ranks that want one region replicate their shares of it. Lowering and pricing both read these decisions, so they
cannot drift apart.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from distgemm.layout.distribution import Axis, Counts, Distribution, Holding, Mask
from distgemm.layout.indices import IndexSet
from distgemm.layout.view import Order
from distgemm.quantities import ceil_div, round_up

# A collective pads its pieces to the largest. Beyond both of these it is cheaper to cut anew and route.
PADDING_RATIO = 1.25
FREE_PADDING_BYTES = 16384


@dataclass(frozen=True)
class Shares:
    """How each group of ranks with one region divides it for a collective."""

    whole: Distribution
    parts: Distribution  # each rank's share
    members: Counts  # the size of each rank's group
    largest: Counts  # the largest share in each rank's group

    @property
    def rooted(self) -> Mask:
        """Where one member's share is the whole region, which makes a broadcast or a reduce."""
        rooted: Mask = (self.members > 1) & (self.largest == self.whole.sizes)
        return rooted

    @property
    def padded(self) -> Counts:
        """The elements in each rank's collective; 0 outside a group."""
        return np.where(self.rooted, self.largest, self.members * self.largest) * (self.members > 1)

    def group(self, rank: int) -> tuple[int, ...]:
        return tuple(np.flatnonzero(self.whole.groups == self.whole.groups[rank]).tolist())

    def root(self, members: tuple[int, ...]) -> int:
        """The place among a rooted group's members of the one that has a share."""
        return int(self.parts.sizes[list(members)].argmax())


@dataclass(frozen=True)
class Reduction:
    shares: Shares
    everywhere: bool  # an all-reduce

    @property
    def result(self) -> Distribution:
        return self.shares.whole.holding_as(Holding.REPLICAS) if self.everywhere else self.shares.parts


@dataclass(frozen=True)
class Delivery:
    """The route from `start` to `end`, then the replication from `end` to `wanted`."""

    start: Distribution
    end: Distribution
    replication: Shares | None
    wanted: Distribution

    @cached_property
    def kept(self) -> Counts:
        return self.end.sizes if self.start is self.end else (self.start & self.end).sizes

    @property
    def routes(self) -> bool:
        return bool((self.kept < self.end.sizes).any())


@dataclass(frozen=True)
class Move:
    read: Distribution  # what each rank reads of its own piece
    reduction: Reduction | None
    delivery: Delivery


def _per_group(groups: Counts, values: Counts, combine: np.ufunc) -> Counts:
    totals = np.zeros(len(groups), np.int64)
    combine.at(totals, groups, values)
    return totals[groups]


def divide(whole: Distribution, home: Distribution | None, order: Order, itemsize: int) -> Shares | None:
    """Shares that follow `home` in each group that it divides well enough, and even ones elsewhere."""
    groups = whole.groups
    members = np.bincount(groups)[groups]
    if members.max() == 1:
        return None
    shares, settled = whole, members == 1
    if home is not None:
        held = whole & home
        largest = _per_group(groups, held.sizes, np.maximum)
        padding = largest * members - whole.sizes
        balanced = (padding <= (PADDING_RATIO - 1) * whole.sizes) | (padding <= FREE_PADDING_BYTES // itemsize)
        covered = _per_group(groups, held.sizes, np.add) == whole.sizes
        follows = covered & (balanced | (largest == whole.sizes))
        shares, settled = held.where(follows, whole), settled | follows
    if not settled.all():
        shares = shares.where(settled, _even_shares(whole, members, order))
    shares = shares.holding_as(Holding.PIECES)
    return Shares(whole, shares, members, _per_group(groups, shares.sizes, np.maximum))


def _even_shares(whole: Distribution, members: Counts, order: Order) -> Distribution:
    """Cuts along the slowest axis that wastes little, so that the pieces mostly need no packing."""
    by_group = np.argsort(whole.groups, kind="stable")
    place = np.empty_like(by_group)
    place[by_group] = np.arange(len(by_group)) - np.searchsorted(whole.groups[by_group], whole.groups[by_group])

    lengths = np.maximum(whole.lengths[list(order)], 1)
    waste = round_up(lengths, members) / lengths
    cut_axis = np.array(order)[np.maximum(waste, 1.07).argmin(axis=0)]

    def cut(axis: Axis, is_cut: Mask) -> Axis:
        def piece(key: tuple[int, int, int]) -> IndexSet:
            indices, index, count = axis.parts[key[0]], key[1], key[2]
            length = ceil_div(indices.size, count)
            return indices.take(index * length, (index + 1) * length)

        keys = zip(axis.choice.tolist(), (place * is_cut).tolist(), np.where(is_cut, members, 1).tolist())
        return Axis.of(list(keys), piece) if is_cut.any() else axis

    return Distribution(whole.shape, [cut(axis, cut_axis == number) for number, axis in enumerate(whole.axes)])


def plan_reduction(
    addends: Distribution, wanted: Distribution, order: Order, itemsize: int, may_all_reduce: bool
) -> Reduction | None:
    """The sum over each group of ranks with one region of `addends`, left near the ranks that want it."""
    is_wanted_once = bool((wanted.groups == np.arange(wanted.ranks)).all())
    shares = divide(addends, wanted if is_wanted_once else None, order, itemsize)
    if shares is None:
        return None
    return Reduction(shares, may_all_reduce and not addends.groups.any() and not wanted.groups.any())


def plan_delivery(source: Distribution, wanted: Distribution, order: Order, itemsize: int) -> Delivery:
    """`source` holds replicas, or pieces that make up exactly what the ranks want."""
    if source.holding is Holding.REPLICAS or source.ranks == 1:
        return Delivery(wanted, wanted, None, wanted)
    replication = divide(wanted, source, order, itemsize)
    return Delivery(source, replication.parts if replication else wanted, replication, wanted)


def plan_move(source: Distribution, wanted: Distribution, order: Order, itemsize: int, sum_size: int) -> Move:
    """`sum_size` is the item size in which addends are summed."""
    if source.holding is Holding.REPLICAS or source.ranks == 1:
        return Move(wanted, None, plan_delivery(source, wanted, order, itemsize))
    read = source.within(wanted.hull)
    reduction = None
    if source.holding is Holding.ADDENDS:
        reduction = plan_reduction(read, wanted, order, sum_size, may_all_reduce=sum_size <= itemsize)
    return Move(read, reduction, plan_delivery(reduction.result if reduction else read, wanted, order, itemsize))
