"""Which region of an array each rank holds. Every layout and every schedule builds this one type."""

from collections.abc import Callable, Hashable, Sequence
from enum import Enum
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from distgemm.layout.indices import EMPTY, IndexSet, Region, Shape, consecutive, whole

Counts = NDArray[np.int64]  # one figure for each rank
Mask = NDArray[np.bool_]
_Key = TypeVar("_Key", bound=Hashable)


class Holding(Enum):
    """What the ranks' regions are to each other."""

    PIECES = "pieces"  # no element has two holders
    REPLICAS = "replicas"
    ADDENDS = "addends"


class Axis(NamedTuple):
    """The distinct index sets along one axis, and which of them each rank has."""

    parts: tuple[IndexSet, ...]
    choice: Counts

    @staticmethod
    def of(keys: Sequence[_Key], part: Callable[[_Key], IndexSet]) -> "Axis":
        """Gives each rank `part(keys[rank])`, and calls `part` once for each distinct key."""
        numbers: dict[IndexSet, int] = {}
        by_key = {key: numbers.setdefault(part(key), len(numbers)) for key in dict.fromkeys(keys)}
        return Axis(tuple(numbers), np.array([by_key[key] for key in keys], np.int64))

    @staticmethod
    def listed(sets: Sequence[IndexSet]) -> "Axis":
        return Axis.of(sets, lambda indices: indices)

    @staticmethod
    def same(indices: IndexSet, ranks: int) -> "Axis":
        return Axis((indices,), np.zeros(ranks, np.int64))

    def map(self, change: Callable[[IndexSet], IndexSet]) -> "Axis":
        changed = Axis.of(self.parts, change)
        return Axis(changed.parts, changed.choice[self.choice])

    def measure(self, figure: Callable[[IndexSet], int]) -> Counts:
        return np.array([figure(part) for part in self.parts], np.int64)[self.choice]

    def shard_sizes(self) -> list[int] | None:
        """Each rank's size, if the ranks divide the axis into consecutive shards in their order."""
        sets = [self.parts[choice] for choice in self.choice]
        sizes = [indices.size for indices in sets]
        return sizes if len(self.parts) > 1 and consecutive(sizes) == sets else None

    def pair(self, other: "Axis", combine: Callable[[IndexSet, IndexSet], IndexSet]) -> "Axis":
        """Combines each rank's two sets."""
        if len(other.parts) == 1:
            return self.map(lambda part: combine(part, other.parts[0]))
        count = len(other.parts)
        keys: list[int] = (self.choice * count + other.choice).tolist()
        return Axis.of(keys, lambda key: combine(self.parts[key // count], other.parts[key % count]))

    def holds_in_one_run(self, other: "Axis") -> Mask:
        """For each rank, whether its set in `other` is a run of consecutive members of its set here."""

        def if_one_run(held: IndexSet, part: IndexSet) -> IndexSet:
            return part if held & part == part and held.holds_in_one_run(part) else EMPTY

        if any(len(part.edges) > 2 for axis in (self, other) for part in axis.parts):
            return self.pair(other, if_one_run).measure(bool) > 0
        held, wanted = (np.array([part.edges or (0, 0) for part in parts])[choice] for parts, choice in (self, other))
        is_inside: Mask = (held[:, 0] <= wanted[:, 0]) & (wanted[:, 1] <= held[:, 1])
        return is_inside

    def where(self, mask: Mask, other: "Axis") -> "Axis":
        parts = self.parts + other.parts
        keys: list[int] = np.where(mask, self.choice, other.choice + len(self.parts)).tolist()
        return Axis.of(keys, parts.__getitem__)


class Distribution:
    """Figures for all ranks are products of per-axis figures, so no pair of ranks is ever listed."""

    def __init__(self, shape: Shape, axes: Sequence[Axis], holding: Holding = Holding.PIECES) -> None:
        self.shape = shape
        self.axes = tuple(axes)
        self.holding = holding

    @staticmethod
    def everywhere(shape: Shape, ranks: int, holding: Holding) -> "Distribution":
        return Distribution(shape, [Axis.same(indices, ranks) for indices in whole(shape)], holding)

    @staticmethod
    def listed(shape: Shape, regions: Sequence[Region]) -> "Distribution":
        return Distribution(shape, [Axis.listed(sets) for sets in zip(*regions)])

    @property
    def ranks(self) -> int:
        return len(self.axes[0].choice)

    def region(self, rank: int) -> Region:
        return tuple(axis.parts[axis.choice[rank]] for axis in self.axes)

    @cached_property
    def lengths(self) -> Counts:
        """Indexed by axis, then rank."""
        return np.array([axis.measure(lambda part: part.size) for axis in self.axes])

    @cached_property
    def sizes(self) -> Counts:
        sizes: Counts = self.lengths.prod(axis=0)
        return sizes

    @cached_property
    def groups(self) -> Counts:
        """For each rank the lowest rank with the same region. A rank with nothing stands alone."""
        leaders: dict[tuple[int, ...], int] = {}
        keys = zip(*(axis.choice.tolist() for axis in self.axes))
        found = np.array([leaders.setdefault(key, rank) for rank, key in enumerate(keys)], np.int64)
        return np.where(self.sizes > 0, found, np.arange(self.ranks))

    @cached_property
    def hull(self) -> Region:
        """Along each axis, every index that some rank holds."""
        holders = self.sizes > 0
        used = ({*axis.choice[holders].tolist()} for axis in self.axes)
        return tuple(IndexSet.union(axis.parts[i] for i in each) for axis, each in zip(self.axes, used))

    @cached_property
    def is_grid(self) -> bool:
        """Whether two ranks' sets along an axis are always equal or disjoint."""
        return all(IndexSet.union(axis.parts).size == sum(part.size for part in axis.parts) for axis in self.axes)

    def holding_as(self, holding: Holding) -> "Distribution":
        return Distribution(self.shape, self.axes, holding)

    def permute(self, order: Sequence[int]) -> "Distribution":
        return Distribution(tuple(self.shape[i] for i in order), [self.axes[i] for i in order], self.holding)

    def __and__(self, other: "Distribution") -> "Distribution":
        """What each rank has in both."""
        axes = [mine.pair(theirs, IndexSet.__and__) for mine, theirs in zip(self.axes, other.axes)]
        return Distribution(self.shape, axes, self.holding)

    def within(self, region: Region) -> "Distribution":
        if region == whole(self.shape):
            return self
        axes = [axis.map(bound.__and__) for axis, bound in zip(self.axes, region)]
        return Distribution(self.shape, axes, self.holding)

    def where(self, mask: Mask, other: "Distribution") -> "Distribution":
        """This distribution on the ranks of `mask`, and `other` on the rest."""
        if mask.all() or not mask.any():
            return self if mask.all() else other.holding_as(self.holding)
        axes = [mine.where(mask, theirs) for mine, theirs in zip(self.axes, other.axes)]
        return Distribution(self.shape, axes, self.holding)

    def only(self, mask: Mask) -> "Distribution":
        if mask.all():
            return self
        return self.where(mask, Distribution(self.shape, [Axis.same(EMPTY, self.ranks)] * len(self.shape)))

    def touching(self, region: Region) -> list[int]:
        """The ranks that hold some of `region`."""
        found = np.ones(self.ranks, bool)
        for axis, indices in zip(self.axes, region):
            found &= np.array([bool(part & indices) for part in axis.parts])[axis.choice]
        return [int(rank) for rank in np.flatnonzero(found)]

    def shared_with(self, region: Region) -> Counts:
        """The number of elements of `region` that each rank holds."""
        counts = np.ones(self.ranks, np.int64)
        for axis, indices in zip(self.axes, region):
            counts *= np.array([(part & indices).size for part in axis.parts], np.int64)[axis.choice]
        return counts

    def offers_view(self, wanted: "Distribution") -> Mask:
        """For each rank, whether its region of `wanted` is a strided view of what it holds."""
        in_one_run = [mine.holds_in_one_run(theirs) for mine, theirs in zip(self.axes, wanted.axes)]
        viewable: Mask = np.logical_and.reduce(in_one_run) | (wanted.sizes == 0)
        return viewable
