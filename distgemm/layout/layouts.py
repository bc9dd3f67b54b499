"""The layouts in which callers hold their arrays."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate
from operator import index, sub
from typing import Any, cast

import numpy as np

from distgemm.errors import ArgumentError
from distgemm.layout.distribution import Axis, Distribution, Holding
from distgemm.layout.indices import EMPTY, IndexSet, Region, Shape, consecutive, even_sizes, lengths, whole
from distgemm.layout.tiling import check_tiling

AXIS_NAMES = ("batch", "m", "n", "k")
Pieces = Sequence[Shape | None]  # the shape of each rank's array, None where it passed none


def whole_number(value: Any, what: str, least: int | None = 0) -> int:
    try:
        number = index(value)
    except TypeError:
        raise ArgumentError(f"{what} must be an integer, not {value!r}") from None
    if least is not None and number < least:
        raise ArgumentError(f"{what} must be at least {least}, not {number}")
    if abs(number) >= 2**63:
        raise ArgumentError(f"{what} is {number}, which does not fit 64 bits")
    return number


def whole_numbers(values: Any, what: str, least: int | None = 0, count: int | None = None) -> Shape:
    if not np.iterable(values) or isinstance(values, str):
        raise ArgumentError(f"{what} must be a sequence of integers, not {values!r}")
    numbers = tuple(whole_number(value, f"each of {what}", least) for value in values)
    if count is not None and len(numbers) != count:
        raise ArgumentError(f"{what} must be {count} integers, not {numbers}")
    return numbers


def checked_shape(shape: Any) -> Shape:
    """A lone integer is the length of a vector."""
    return whole_numbers(shape if np.iterable(shape) else [shape], "shape")


def commonest_shape(shapes: Iterable[Shape | None]) -> Shape:
    return Counter(shape for shape in shapes if shape is not None).most_common(1)[0][0]


class Layout(ABC):
    """How an array is spread over the ranks. The methods are private to distgemm."""

    def _global_shape(self, pieces: Pieces) -> Shape:
        """The shape of the whole array. At least one rank has a piece."""
        return commonest_shape(pieces)

    @abstractmethod
    def _distribute(self, shape: Shape, everyone: Sequence["Layout"]) -> Distribution:
        """`everyone` is each rank's layout."""

    def _numbered(self, ndim: int, names: Mapping[str, int]) -> "Layout":
        """The layout with its axis as a number, given the axes that names stand for."""
        return self

    def _completed(self, pieces: Pieces, rank: int) -> "Layout":
        """The layout with whatever it leaves open read from the ranks' arrays."""
        return self

    def _common(self) -> object:
        """The part of the layout that every rank must pass alike."""
        return self

    def _fits_any_shape(self, ranks: int) -> bool:
        """Whether pieces of any size lie alike under it, so that a program for one size can serve as a template."""
        return False

    def _local_shape(self, shape: Shape, rank: int, ranks: int) -> Shape:
        return lengths(self._distribute(shape, [self] * ranks).region(rank))

    # The rest serves Arrays, whose layouts are numbered, and needs no other rank. As here, each rank holds everything.

    def _shows_shape(self, is_stated: bool) -> bool:
        """Whether a rank can place its piece without the others, given the array's shape or not."""
        return True

    def _shape_around(self, piece: Shape) -> Shape:
        """The shape of the whole array, where one piece shows it."""
        return piece

    def _own_region(self, shape: Shape, rank: int, ranks: int) -> Region:
        """The rank's indices. Raises an error if the layout does not fit the shape."""
        return whole(shape)

    def _held_below(self, corner: Shape, shape: Shape, rank: int, ranks: int) -> Shape:
        """Along each axis, how many of the rank's indices lie below the corner's."""
        return corner

    def _sliced(self, starts: Shape, stops: Shape, shape: Shape, ranks: int) -> "Layout":
        """The layout of the slice between these corners."""
        return self

    def _permuted(self, order: Shape) -> "Layout":
        """The layout of the array with its axes in this order."""
        return self

    def _sized(self, shape: Shape, ranks: int) -> "Layout":
        """The layout with the sizes of its shards, by which a call sees that the ranks mean one array."""
        return self

    def _simplified(self, shape: Shape, ranks: int) -> "Layout":
        """The layout without the sizes of its shards, if they are the even ones."""
        return self


@dataclass(frozen=True)
class Replicated(Layout):
    """Every rank holds the whole array."""

    def _fits_any_shape(self, ranks: int) -> bool:
        return True

    def _local_shape(self, shape: Shape, rank: int, ranks: int) -> Shape:
        return shape

    def _distribute(self, shape: Shape, everyone: Sequence[Layout]) -> Distribution:
        return Distribution.everywhere(shape, len(everyone), Holding.REPLICAS)


@dataclass(frozen=True)
class Cheapest(Replicated):
    """Leaves the layout of a new result to the planner. Where nothing chooses, every rank gets the whole."""


@dataclass(frozen=True)
class Partial(Layout):
    """Every rank holds one addend of the whole array."""

    def _fits_any_shape(self, ranks: int) -> bool:
        return True

    def _local_shape(self, shape: Shape, rank: int, ranks: int) -> Shape:
        return shape

    def _distribute(self, shape: Shape, everyone: Sequence[Layout]) -> Distribution:
        return Distribution.everywhere(shape, len(everyone), Holding.ADDENDS)


@dataclass(frozen=True)
class Root(Layout):
    """One rank holds the whole array; the others pass and receive None."""

    rank: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "rank", whole_number(self.rank, "Root's rank"))

    def _global_shape(self, pieces: Pieces) -> Shape:
        return commonest_shape(pieces[self.rank : self.rank + 1] if any(pieces[self.rank :][:1]) else pieces)

    def _fits_any_shape(self, ranks: int) -> bool:
        return ranks == 1

    def _distribute(self, shape: Shape, everyone: Sequence[Layout]) -> Distribution:
        regions = [(EMPTY,) * len(shape)] * len(everyone)
        regions[self.rank] = self._own_region(shape, self.rank, len(everyone))
        return Distribution.listed(shape, regions)

    def _shows_shape(self, is_stated: bool) -> bool:
        return False  # the other ranks may pass None, and have to learn the type

    def _own_region(self, shape: Shape, rank: int, ranks: int) -> Region:
        if self.rank >= ranks:
            raise ArgumentError(f"{self} names rank {self.rank}, but there are only {ranks} ranks")
        return whole(self._held_below(shape, shape, rank, ranks))

    def _held_below(self, corner: Shape, shape: Shape, rank: int, ranks: int) -> Shape:
        return corner if rank == self.rank else (0,) * len(corner)


@dataclass(frozen=True)
class Sharded(Layout):
    """Consecutive pieces along one axis, in rank order. Pieces may be uneven or empty.

    `axis` is an axis number of the array as passed, or "batch", "m", "n" or "k".
    """

    axis: int | str
    sizes: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.axis, str):
            object.__setattr__(self, "axis", whole_number(self.axis, "Sharded's axis", None))
        elif self.axis not in AXIS_NAMES:
            raise ArgumentError(f"Sharded's axis is {self.axis!r}; use a number or one of {AXIS_NAMES}")
        if self.sizes is not None:
            object.__setattr__(self, "sizes", whole_numbers(self.sizes, "Sharded's sizes"))

    def _numbered(self, ndim: int, names: Mapping[str, int]) -> Layout:
        if isinstance(self.axis, int):
            if not -ndim <= self.axis < ndim:
                raise ArgumentError(f"{self} names axis {self.axis}, but the array has {ndim} axes")
            return replace(self, axis=self.axis % ndim)
        if self.axis not in names:
            choices = " or ".join([*map(repr, names), "an axis number"])
            raise ArgumentError(f"{self} names an axis that this array lacks; use {choices}")
        return replace(self, axis=names[self.axis])

    def _completed(self, pieces: Pieces, rank: int) -> Layout:
        if self.sizes is not None:
            return self
        return replace(self, sizes=[piece[int(self.axis)] if piece else 0 for piece in pieces])

    def _global_shape(self, pieces: Pieces) -> Shape:
        axis, extent = int(self.axis), sum(self.sizes or ())
        return commonest_shape((*piece[:axis], extent, *piece[axis + 1 :]) for piece in pieces if piece)

    def _fits_any_shape(self, ranks: int) -> bool:
        return self.sizes is None or ranks > 1  # a template keeps stated sizes, and leaves the other axes open

    def _shard_sizes(self, shape: Shape, ranks: int) -> Sequence[int]:
        axis = int(self.axis)
        sizes = even_sizes(shape[axis], ranks) if self.sizes is None else self.sizes
        if len(sizes) != ranks or sum(sizes) != shape[axis]:
            raise ArgumentError(
                f"the pieces along axis {axis} have sizes {tuple(sizes)}, but {ranks} sizes, one a rank, "
                f"that add up to {shape[axis]} are due"
            )
        return sizes

    def _distribute(self, shape: Shape, everyone: Sequence[Layout]) -> Distribution:
        axes = [Axis.same(indices, len(everyone)) for indices in whole(shape)]
        axes[int(self.axis)] = Axis.listed(consecutive(self._shard_sizes(shape, len(everyone))))
        return Distribution(shape, axes)

    def _shows_shape(self, is_stated: bool) -> bool:
        return is_stated or self.sizes is not None

    def _shape_around(self, piece: Shape) -> Shape:
        return piece if self.sizes is None else self._with_extent(piece, sum(self.sizes))

    def _with_extent(self, shape: Shape, extent: int) -> Shape:
        axis = int(self.axis)
        return (*shape[:axis], extent, *shape[axis + 1 :])

    def _own_region(self, shape: Shape, rank: int, ranks: int) -> Region:
        region = list(whole(shape))
        region[int(self.axis)] = consecutive(self._shard_sizes(shape, ranks))[rank]
        return tuple(region)

    def _held_below(self, corner: Shape, shape: Shape, rank: int, ranks: int) -> Shape:
        if ranks == 1:
            return corner
        sizes = self._shard_sizes(shape, ranks)
        return self._with_extent(corner, _count_below(corner[int(self.axis)], sum(sizes[:rank]), sizes[rank]))

    def _sliced(self, starts: Shape, stops: Shape, shape: Shape, ranks: int) -> Layout:
        axis = int(self.axis)
        if ranks == 1:  # so that all slices share their plans
            return _sharded(axis, None)
        start, extent = starts[axis], stops[axis] - starts[axis]
        if extent == shape[axis]:
            return self
        edges = [_count_below(edge, start, extent) for edge in accumulate(self._shard_sizes(shape, ranks), initial=0)]
        return _sharded(axis, tuple(map(sub, edges[1:], edges)))

    def _permuted(self, order: Shape) -> Layout:
        return _sharded(order.index(int(self.axis)), self.sizes)

    def _sized(self, shape: Shape, ranks: int) -> Layout:
        if self.sizes is not None or ranks == 1:
            return self
        return _evenly_sharded(int(self.axis), shape[int(self.axis)], ranks)

    def _simplified(self, shape: Shape, ranks: int) -> Layout:
        axis = int(self.axis)
        return _sharded(axis, None) if ranks == 1 or self == _evenly_sharded(axis, shape[axis], ranks) else self


_sharded = lru_cache(maxsize=256)(Sharded)  # checking the fields takes longer than making a view


@lru_cache(maxsize=256)
def _evenly_sharded(axis: int, extent: int, ranks: int) -> Sharded:
    return Sharded(axis, even_sizes(extent, ranks))


@dataclass(frozen=True)
class Box(Layout):
    """This rank's own rectangular part. `shape` is needed only where no local array shows it."""

    global_shape: Sequence[int]
    start: Sequence[int]
    shape: Sequence[int] | None = None

    def __post_init__(self) -> None:
        # Bounds differ from rank to rank, so the call checks them, where every rank hears of an error.
        object.__setattr__(self, "global_shape", whole_numbers(self.global_shape, "Box's global_shape"))
        object.__setattr__(self, "start", whole_numbers(self.start, "Box's start", None))
        if self.shape is not None:
            object.__setattr__(self, "shape", whole_numbers(self.shape, "Box's shape", None))

    def _common(self) -> object:
        return f"Box(global_shape={self.global_shape}, ...)"

    def _completed(self, pieces: Pieces, rank: int) -> Layout:
        if self.shape is not None:
            return self
        return replace(self, shape=pieces[rank] or (0,) * len(self.global_shape))

    def _global_shape(self, pieces: Pieces) -> Shape:
        return tuple(self.global_shape)

    def _local_shape(self, shape: Shape, rank: int, ranks: int) -> Shape:
        return lengths(self._region(shape, rank))

    def _region(self, shape: Shape, rank: int) -> Region:
        if self.global_shape != shape:
            raise ArgumentError(f"Box's global_shape is {self.global_shape}, but the array's is {shape}")
        if self.shape is None:
            raise ArgumentError(f"rank {rank}'s Box needs `shape`, since no local array shows it")
        if not len(self.start) == len(self.shape) == len(shape) or any(
            first < 0 or length < 0 or first + length > extent
            for first, length, extent in zip(self.start, self.shape, shape)
        ):
            raise ArgumentError(
                f"rank {rank}'s Box with start {self.start} and shape {self.shape} does not lie inside {shape}"
            )
        return tuple(IndexSet.span(first, first + length) for first, length in zip(self.start, self.shape))

    def _distribute(self, shape: Shape, everyone: Sequence[Layout]) -> Distribution:
        regions = [cast(Box, box)._region(shape, rank) for rank, box in enumerate(everyone)]
        distribution = Distribution.listed(shape, regions)
        check_tiling(distribution)
        return distribution

    def _shape_around(self, piece: Shape) -> Shape:
        return tuple(self.global_shape)

    def _own_region(self, shape: Shape, rank: int, ranks: int) -> Region:
        return self._region(shape, rank)

    def _held_below(self, corner: Shape, shape: Shape, rank: int, ranks: int) -> Shape:
        return tuple(map(_count_below, corner, self.start, self.shape or ()))

    def _sliced(self, starts: Shape, stops: Shape, shape: Shape, ranks: int) -> Layout:
        if ranks == 1:  # so that all slices share their plans
            return _WHOLE
        extents = tuple(map(sub, stops, starts))
        own = map(sub, self._held_below(stops, shape, 0, ranks), self._held_below(starts, shape, 0, ranks))
        return Box(extents, tuple(map(_count_below, self.start, starts, extents)), tuple(own))

    def _permuted(self, order: Shape) -> Layout:
        return Box(*([each[axis] for axis in order] for each in (self.global_shape, self.start, self.shape or ())))


def _count_below(index: int, start: int, length: int) -> int:
    """How many of the `length` indices from `start` on lie below `index`."""
    return min(max(index - start, 0), length)


_WHOLE, CHEAPEST = Replicated(), Cheapest()
