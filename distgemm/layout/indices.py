"""Sets of indices along one axis, and regions made of one set per axis."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import accumulate, chain, pairwise
from math import prod
from operator import sub

import numpy as np
from numpy.typing import NDArray

from distgemm.quantities import ceil_div

_MANY_EDGES = 64  # from here on NumPy is faster than a loop


class IndexSet:
    """Ascending indices, kept as the edges of half-open intervals that do not touch.

    An array that holds a set stores its members in ascending order; a member's place in that order
    is its position.
    """

    __slots__ = ("_array", "_before", "_hash", "edges", "size")

    def __init__(self, edges: tuple[int, ...], size: int | None = None) -> None:
        """`size` spares the count of the members."""
        if size is None:
            size = edges[1] - edges[0] if len(edges) == 2 else sum(edges[1::2]) - sum(edges[::2])
        self.edges, self.size = edges, size
        self._array: NDArray[np.int64] | None = None
        self._hash = hash(edges if len(edges) <= _MANY_EDGES else (size, edges[:: len(edges) // 16]))
        self._before: list[int] | None = None

    @staticmethod
    def _between(starts: NDArray[np.int64], stops: NDArray[np.int64]) -> "IndexSet":
        """The union of intervals that are not empty, and are sorted by their starts."""
        if not len(starts):
            return EMPTY
        reach = np.maximum.accumulate(stops)
        begins = np.concatenate([[True], starts[1:] > reach[:-1]])
        edges = np.column_stack([starts[begins], reach[np.roll(begins, -1)]]).ravel()
        indices = IndexSet(tuple(edges.tolist()), int((edges[1::2] - edges[::2]).sum()))
        indices._array = edges
        return indices

    def _edge_array(self) -> NDArray[np.int64]:
        if self._array is None:
            self._array = np.fromiter(self.edges, np.int64, len(self.edges))
        return self._array

    @staticmethod
    def span(start: int, stop: int) -> "IndexSet":
        return IndexSet((start, stop)) if start < stop else EMPTY

    @staticmethod
    def of(intervals: Iterable[tuple[int, int]]) -> "IndexSet":
        """The union of intervals that are sorted by their starts."""
        edges: list[int] = []
        for start, stop in intervals:
            if start >= stop:
                continue
            if edges and start <= edges[-1]:
                edges[-1] = max(edges[-1], stop)
            else:
                edges += start, stop
        return IndexSet(tuple(edges))

    @staticmethod
    def union(sets: Iterable["IndexSet"]) -> "IndexSet":
        sets = tuple(sets)
        if len(sets) == 1:
            return sets[0]
        if sum(len(each.edges) for each in sets) > 4 * _MANY_EDGES:
            return _large_union(sets)
        return IndexSet.of(sorted(chain.from_iterable(each.intervals() for each in sets)))

    @staticmethod
    def blocks(starts: range, length: int, extent: int) -> "IndexSet":
        """Blocks of one length, of which the last is cut off at `extent`."""
        if len(starts) > _MANY_EDGES:
            many = np.arange(starts.start, starts.stop, starts.step)
            return IndexSet._between(many, np.minimum(many + length, extent))
        return IndexSet.of((start, min(start + length, extent)) for start in starts)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, IndexSet) or self._hash != other._hash:
            return False
        if self.edges is not other.edges:
            if self.edges != other.edges:
                return False
            self.edges = other.edges = min(self.edges, other.edges, key=id)  # so that long ones are compared once
        return True

    def __hash__(self) -> int:
        return self._hash

    def __bool__(self) -> bool:
        return self.size > 0

    def __repr__(self) -> str:
        shown = [f"{start}:{stop}" for start, stop in zip(self.edges[:6:2], self.edges[1:6:2])]
        more = f",... ({self.size} in all)" if len(self.edges) > 6 else ""
        return ",".join(shown) + more or "none"

    @property
    def is_interval(self) -> bool:
        return len(self.edges) <= 2

    @property
    def first(self) -> int:
        return self.edges[0] if self.edges else 0

    def intervals(self) -> Iterator[tuple[int, int]]:
        return zip(self.edges[::2], self.edges[1::2])

    def members(self) -> NDArray[np.int64]:
        starts = np.array(self.edges[::2], np.int64)
        lengths = np.array(self.edges[1::2], np.int64) - starts
        members: NDArray[np.int64] = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
        return members + np.arange(self.size)

    def __and__(self, other: "IndexSet") -> "IndexSet":
        few, many = (self, other) if len(self.edges) <= len(other.edges) else (other, self)
        if not few.size:
            return few
        if len(many.edges) == 2:
            (start, stop), (low, high) = few.edges, many.edges
            if low <= start and stop <= high:
                return few
            return many if start <= low and high <= stop else IndexSet.span(max(start, low), min(stop, high))
        if few == many:
            return few
        if few.is_interval and few.edges[0] <= many.edges[0] and many.edges[-1] <= few.edges[1]:
            return many
        if len(few.edges) > _MANY_EDGES:
            return _large_intersection(few, many)
        if few.is_interval and len(many.edges) > _MANY_EDGES:
            return _large_window(many, *few.edges)
        edges: list[int] = []
        for start, stop in few.intervals():
            edges += many._clip(start, stop)
        return IndexSet(tuple(edges))

    def _clip(self, start: int, stop: int) -> tuple[int, ...]:
        # An odd number of edges below a point means that the point is inside an interval.
        low, high = bisect_right(self.edges, start), bisect_left(self.edges, stop)
        return (start,) * (low % 2) + self.edges[low:high] + (stop,) * (high % 2)

    def _members_before(self) -> list[int]:
        if self._before is None:
            self._before = [0, *accumulate(map(sub, self.edges[1::2], self.edges[::2]))]
        return self._before

    def position(self, member: int) -> int:
        interval = (bisect_right(self.edges, member) - 1) // 2
        return self._members_before()[interval] + member - self.edges[2 * interval]

    def member(self, position: int) -> int:
        before = self._members_before()
        interval = bisect_right(before, position) - 1
        return self.edges[2 * interval] + position - before[interval]

    def positions(self, subset: "IndexSet") -> "IndexSet":
        """Where the members of `subset` lie in an array that holds this set."""
        if not subset:
            return EMPTY
        if self.holds_in_one_run(subset):
            first = self.position(subset.first)
            return IndexSet.span(first, first + subset.size)
        if len(subset.edges) > _MANY_EDGES:
            # Only the part of this set that the subset spans matters, and a step's subset is short.
            own, edges = np.array(self._clip(subset.first, subset.edges[-1])), np.array(subset.edges)
            skipped = own[::2] - np.cumsum([self.position(subset.first), *(own[1:-1:2] - own[:-2:2])])
            edges -= np.repeat(skipped[np.searchsorted(own[::2], edges[::2], "right") - 1], 2)
            apart = np.repeat(edges[1:-1:2] != edges[2::2], 2)
            return IndexSet(tuple(edges[np.concatenate([[True], apart, [True]])].tolist()))
        places = ((self.position(start), stop - start) for start, stop in subset.intervals())
        return IndexSet.of((place, place + length) for place, length in places)

    def holds_in_one_run(self, subset: "IndexSet") -> bool:
        """Whether the members of `subset` have consecutive positions."""
        if subset.is_interval:
            return True
        return self.position(subset.edges[-1] - 1) - self.position(subset.first) == subset.size - 1

    def take(self, start: int, stop: int) -> "IndexSet":
        """The members at positions `start` to `stop`."""
        stop = min(stop, self.size)
        if start >= stop:
            return EMPTY
        if self.is_interval:
            return IndexSet((self.first + start, self.first + stop))
        return IndexSet(self._clip(self.member(start), self.member(stop - 1) + 1), stop - start)

    def coarsened(self, length: int) -> "IndexSet":
        """The numbers of the blocks of this length that have a member."""
        return IndexSet.of((start // length, ceil_div(stop, length)) for start, stop in self.intervals())

    def piece(self, index: int, count: int, granule: int = 1) -> "IndexSet":
        """One of `count` near-equal pieces. Cuts fall on multiples of `granule` if balance allows it."""
        length = self.size // count
        # Sixteen elements keep every type aligned, and are worth more imbalance than a whole tile is.
        while granule > 1 and length < granule * (16 if granule > 16 else 8):
            granule //= 2
        units, extra = divmod(ceil_div(self.size, granule), count)
        start, stop = (granule * (units * i + min(i, extra)) for i in (index, index + 1))
        return self.take(start, stop)


# A search meets the same few block-cyclic sets again and again.
@lru_cache(maxsize=256)
def _large_intersection(few: IndexSet, many: IndexSet) -> IndexSet:
    x, y = few._edge_array(), many._edge_array()
    first, last = np.searchsorted(y[1::2], x[::2], "right"), np.searchsorted(y[::2], x[1::2], "left")
    counts = last - first  # of the intervals of `many` that each one of `few` meets
    if not counts.any():
        return EMPTY
    own = np.repeat(np.arange(len(counts)), counts)
    other = np.arange(len(own)) + (last - np.cumsum(counts))[own]
    starts, stops = np.maximum(x[::2][own], y[::2][other]), np.minimum(x[1::2][own], y[1::2][other])
    return few if (stops - starts).sum() == few.size else IndexSet._between(starts, stops)


@lru_cache(maxsize=256)
def _large_window(many: IndexSet, start: int, stop: int) -> IndexSet:
    edges = many._clip(start, stop)
    return IndexSet(edges, many.position(edges[-1] - 1) + 1 - many.position(edges[0])) if edges else EMPTY


@lru_cache(maxsize=32)
def _large_union(sets: tuple[IndexSet, ...]) -> IndexSet:
    edges = np.concatenate([each._edge_array() for each in sets])
    order = np.argsort(edges[::2], kind="stable")
    return IndexSet._between(edges[::2][order], edges[1::2][order])


EMPTY = IndexSet(())
Region = tuple[IndexSet, ...]
Shape = tuple[int, ...]


def consecutive(sizes: Iterable[int]) -> list[IndexSet]:
    return [IndexSet.span(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def even_sizes(extent: int, count: int) -> tuple[int, ...]:
    """The piece lengths of `numpy.array_split`."""
    return tuple(extent // count + (index < extent % count) for index in range(count))


def whole(shape: Shape) -> Region:
    return tuple(IndexSet.span(0, extent) for extent in shape)


def lengths(region: Region) -> Shape:
    return tuple(indices.size for indices in region)


def volume(region: Region) -> int:
    return prod(indices.size for indices in region)


def intersect(left: Region, right: Region) -> Region:
    return tuple(a & b for a, b in zip(left, right, strict=True))
