"""The layouts in which callers hold their arrays."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from operator import index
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


def _numbers(values: Any, what: str, least: int | None = 0, count: int | None = None) -> Shape:
    if not np.iterable(values) or isinstance(values, str):
        raise ArgumentError(f"{what} must be a sequence of integers, not {values!r}")
    numbers = tuple(whole_number(value, f"each of {what}", least) for value in values)
    if count is not None and len(numbers) != count:
        raise ArgumentError(f"{what} must be {count} integers, not {numbers}")
    return numbers


def _commonest(shapes: Iterable[Shape | None]) -> Shape:
    return Counter(shape for shape in shapes if shape is not None).most_common(1)[0][0]


class Layout(ABC):
    """How an array is spread over the ranks. The methods are private to distgemm."""

    def _global_shape(self, pieces: Pieces) -> Shape:
        """The shape of the whole array. At least one rank has a piece."""
        return _commonest(pieces)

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
        return _commonest(pieces[self.rank : self.rank + 1] if any(pieces[self.rank :][:1]) else pieces)

    def _fits_any_shape(self, ranks: int) -> bool:
        return ranks == 1

    def _distribute(self, shape: Shape, everyone: Sequence[Layout]) -> Distribution:
        if self.rank >= len(everyone):
            raise ArgumentError(f"{self} names rank {self.rank}, but there are only {len(everyone)} ranks")
        regions = [(EMPTY,) * len(shape)] * len(everyone)
        regions[self.rank] = whole(shape)
        return Distribution.listed(shape, regions)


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
            object.__setattr__(self, "sizes", _numbers(self.sizes, "Sharded's sizes"))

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
        return _commonest((*piece[:axis], extent, *piece[axis + 1 :]) for piece in pieces if piece)

    def _fits_any_shape(self, ranks: int) -> bool:
        return self.sizes is None

    def _distribute(self, shape: Shape, everyone: Sequence[Layout]) -> Distribution:
        axis, ranks = int(self.axis), len(everyone)
        sizes = even_sizes(shape[axis], ranks) if self.sizes is None else self.sizes
        if len(sizes) != ranks or sum(sizes) != shape[axis]:
            raise ArgumentError(
                f"the pieces along axis {axis} have sizes {tuple(sizes)}, but {ranks} sizes, one a rank, "
                f"that add up to {shape[axis]} are due"
            )
        axes = [Axis.same(indices, ranks) for indices in whole(shape)]
        axes[axis] = Axis.listed(consecutive(sizes))
        return Distribution(shape, axes)


@dataclass(frozen=True)
class BlockCyclic(Layout):
    """ScaLAPACK's distribution of the last two axes. Ranks beyond the grid hold nothing.

    `source` is the grid position of the first block, and `order` is how ranks fill the grid.
    """

    grid: Sequence[int]
    block: Sequence[int]
    source: Sequence[int] = (0, 0)
    order: str = "row"

    def __post_init__(self) -> None:
        for field, least in (("grid", 1), ("block", 1), ("source", 0)):
            numbers = _numbers(getattr(self, field), f"BlockCyclic's {field}", least, count=2)
            object.__setattr__(self, field, numbers)
        if any(first >= count for first, count in zip(self.source, self.grid)):
            raise ArgumentError(f"BlockCyclic's source {self.source} lies outside its grid {self.grid}")
        if not isinstance(self.order, str) or self.order not in ("row", "col"):
            raise ArgumentError(f"BlockCyclic's order is {self.order!r}; use 'row' or 'col'")

    def _places(self, ranks: int) -> list[list[int]]:
        """The grid row, then the grid column, of every rank; -1 beyond the grid."""
        rows, columns = self.grid
        if rows * columns > ranks:
            raise ArgumentError(f"the grid {rows} x {columns} needs {rows * columns} ranks, not {ranks}")
        places = [
            divmod(rank, columns) if self.order == "row" else divmod(rank, rows)[::-1] for rank in range(rows * columns)
        ]
        return [[*line, *[-1] * (ranks - rows * columns)] for line in zip(*places)]

    def _numbered(self, ndim: int, names: Mapping[str, int]) -> Layout:
        if ndim < 2:
            raise ArgumentError(f"BlockCyclic needs an array of two or more axes, not {ndim}")
        return self

    def _global_shape(self, pieces: Pieces) -> Shape:
        extents = []
        for axis, places in zip((-2, -1), self._places(len(pieces))):
            longest: Counter[int] = Counter()
            for place, piece in zip(places, pieces):
                if piece and place >= 0:
                    longest[place] = max(longest[place], piece[axis])
            extents.append(longest.total())
        filled = [piece for piece in pieces if piece and prod(piece)] or pieces
        return (*_commonest(piece[:-2] for piece in filled if piece), *extents)

    def _fits_any_shape(self, ranks: int) -> bool:
        return ranks == 1

    def _distribute(self, shape: Shape, everyone: Sequence[Layout]) -> Distribution:
        ranks = len(everyone)

        def deal(side: int, places: list[int]) -> Axis:
            extent, block, owners = shape[side - 2], self.block[side], self.grid[side]
            turns = [(place - self.source[side]) % owners if place >= 0 else -1 for place in places]
            return Axis.of(turns, lambda i: IndexSet.cyclic(extent, block, owners, i) if i >= 0 else EMPTY)

        batch = [Axis.same(indices, ranks) for indices in whole(shape[:-2])]
        return Distribution(shape, batch + [deal(*each) for each in enumerate(self._places(ranks))])


@dataclass(frozen=True)
class Box(Layout):
    """This rank's own rectangular part. `shape` is needed only where no local array shows it."""

    global_shape: Sequence[int]
    start: Sequence[int]
    shape: Sequence[int] | None = None

    def __post_init__(self) -> None:
        # Bounds differ from rank to rank, so the call checks them, where every rank hears of an error.
        object.__setattr__(self, "global_shape", _numbers(self.global_shape, "Box's global_shape"))
        object.__setattr__(self, "start", _numbers(self.start, "Box's start", None))
        if self.shape is not None:
            object.__setattr__(self, "shape", _numbers(self.shape, "Box's shape", None))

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
