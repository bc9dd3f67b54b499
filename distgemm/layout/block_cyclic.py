"""ScaLAPACK's block-cyclic layout, and its submatrices."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from math import prod

from distgemm.errors import ArgumentError
from distgemm.layout.cyclic_axis import CyclicAxis
from distgemm.layout.distribution import Axis, Distribution
from distgemm.layout.indices import Region, Shape, whole
from distgemm.layout.layouts import Layout, Pieces, commonest_shape, whole_numbers


class Cyclic(Layout):
    """Two axes dealt in blocks over the rows and the columns of a grid. Ranks beyond the grid hold nothing."""

    order: str  # how ranks fill the grid

    @property
    @abstractmethod
    def _sides(self) -> tuple[CyclicAxis, CyclicAxis]:
        """How the grid's rows, and its columns, share their axis."""

    @property
    def _axes(self) -> tuple[int, int]:
        """Those two axes, counted from the end."""
        return -2, -1

    def _place(self, rank: int, ranks: int) -> tuple[int, int]:
        """The rank's row and column in the grid; -1 beyond it."""
        rows, columns = self._sides[0].owners, self._sides[1].owners
        if rows * columns > ranks:
            raise ArgumentError(f"the grid {rows} x {columns} needs {rows * columns} ranks, not {ranks}")
        if rank >= rows * columns:
            return -1, -1
        return divmod(rank, columns) if self.order == "row" else (rank % rows, rank // rows)

    def _places(self, ranks: int) -> list[tuple[int, ...]]:
        """The grid row, then the grid column, of every rank."""
        return list(zip(*(self._place(rank, ranks) for rank in range(ranks))))

    def _numbered(self, ndim: int, names: Mapping[str, int]) -> Layout:
        if ndim < -self._axes[0]:
            least = "two" if self._axes[0] == -2 else -self._axes[0]
            raise ArgumentError(f"{type(self).__name__} needs an array of {least} or more axes, not {ndim}")
        return self

    def _global_shape(self, pieces: Pieces) -> Shape:
        filled = [piece for piece in pieces if piece and prod(piece)] or pieces
        others = (
            tuple(0 if axis in self._axes else extent for axis, extent in enumerate(piece, -len(piece)))
            for piece in filled
            if piece
        )
        shape = list(commonest_shape(others))
        for axis, places in zip(self._axes, self._places(len(pieces))):
            longest: Counter[int] = Counter()
            for place, piece in zip(places, pieces):
                if piece and place >= 0:
                    longest[place] = max(longest[place], piece[axis])
            shape[axis] = longest.total()
        return tuple(shape)

    def _fits_any_shape(self, ranks: int) -> bool:
        return ranks == 1

    def _distribute(self, shape: Shape, everyone: Sequence[Layout]) -> Distribution:
        ranks = len(everyone)
        axes = [Axis.same(indices, ranks) for indices in whole(shape)]
        for axis, side, places in zip(self._axes, self._sides, self._places(ranks)):
            axes[axis] = Axis.of(places, partial(side.indices, shape[axis]))
        return Distribution(shape, axes)

    def _local_shape(self, shape: Shape, rank: int, ranks: int) -> Shape:
        return self._held_below(shape, shape, rank, ranks)

    def _shows_shape(self, is_stated: bool) -> bool:
        return is_stated

    def _own_region(self, shape: Shape, rank: int, ranks: int) -> Region:
        region = list(whole(shape))
        for axis, side, place in zip(self._axes, self._sides, self._place(rank, ranks)):
            region[axis] = side.indices(shape[axis], place)
        return tuple(region)

    def _held_below(self, corner: Shape, shape: Shape, rank: int, ranks: int) -> Shape:
        counts = list(corner)
        for axis, side, place in zip(self._axes, self._sides, self._place(rank, ranks)):
            counts[axis] = side.count_below(corner[axis], place)
        return tuple(counts)

    def _sliced(self, starts: Shape, stops: Shape, shape: Shape, ranks: int) -> Layout:
        (rows, columns), axes = self._sides, self._axes
        return cyclic(rows.starting_at(starts[axes[0]]), columns.starting_at(starts[axes[1]]), self.order, axes)

    def _permuted(self, order: Shape) -> Layout:
        ndim, (rows, columns) = len(order), self._sides
        first, second = (order.index(axis + ndim) - ndim for axis in self._axes)
        if first < second:
            return cyclic(rows, columns, self.order, (first, second))
        return cyclic(columns, rows, "col" if self.order == "row" else "row", (second, first))


@dataclass(frozen=True)
class BlockCyclic(Cyclic):
    """ScaLAPACK's distribution of the last two axes. Ranks beyond the grid hold nothing.

    `source` is the grid position of the first block, and `order` is how ranks fill the grid.
    """

    grid: Sequence[int]
    block: Sequence[int]
    source: Sequence[int] = (0, 0)
    order: str = "row"

    def __post_init__(self) -> None:
        for field, least in (("grid", 1), ("block", 1), ("source", 0)):
            numbers = whole_numbers(getattr(self, field), f"BlockCyclic's {field}", least, count=2)
            object.__setattr__(self, field, numbers)
        if any(first >= count for first, count in zip(self.source, self.grid)):
            raise ArgumentError(f"BlockCyclic's source {self.source} lies outside its grid {self.grid}")
        if not isinstance(self.order, str) or self.order not in ("row", "col"):
            raise ArgumentError(f"BlockCyclic's order is {self.order!r}; use 'row' or 'col'")

    @cached_property
    def _sides(self) -> tuple[CyclicAxis, CyclicAxis]:
        rows, columns = map(CyclicAxis, self.block, self.block, self.source, self.grid)
        return rows, columns


@dataclass(frozen=True)
class CyclicView(Cyclic):
    """The layout of a view of a block-cyclic array: its first blocks may be cut, and its axes in another order."""

    rows: CyclicAxis
    columns: CyclicAxis
    order: str = "row"
    axes: tuple[int, int] = -2, -1

    @property
    def _sides(self) -> tuple[CyclicAxis, CyclicAxis]:
        return self.rows, self.columns

    @property
    def _axes(self) -> tuple[int, int]:
        return self.axes


@lru_cache(maxsize=1024)
def cyclic(rows: CyclicAxis, columns: CyclicAxis, order: str = "row", axes: tuple[int, int] = (-2, -1)) -> Cyclic:
    """The layout with these sides, as a BlockCyclic where that can say it."""
    firsts, blocks, sources, grid = zip(rows, columns)
    if firsts == blocks and axes == (-2, -1):
        return BlockCyclic(grid, blocks, sources, order)
    return CyclicView(rows, columns, order, axes)
