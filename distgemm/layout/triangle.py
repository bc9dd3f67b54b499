"""A triangle of a square matrix, and the rectangles that make it up within a tile.

Operations take strided views alone, so a triangle is multiplied and copied as few batches of equal rectangles.
"""

from collections import defaultdict
from collections.abc import Iterator
from enum import Enum
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distgemm.layout.distribution import Axis
from distgemm.layout.indices import IndexSet, Region, Shape
from distgemm.layout.view import View

_Table = NDArray[np.int64]
_BINS = 32  # along each side, by which a tile's share is estimated
# A rectangle's coordinates: in the tile, and in a buffer that has the blocks on the diagonal side by side.
ROW, COLUMN, PACKED_ROW, PACKED_COLUMN = range(4)


class Triangle(Enum):
    """Each includes the diagonal."""

    LOWER = "lower"
    UPPER = "upper"

    def hull(self, region: Region) -> Region:
        """The region without the rows and columns that have no element in the triangle."""
        *batch, major, minor = self._oriented(region)
        end = major.edges[-1] if major else 0
        return self._oriented((*batch, major & IndexSet.span(minor.first, end), minor & IndexSet.span(0, end)))

    def shares(self, rows: Axis, columns: Axis, extent: int) -> NDArray[np.float64]:
        """For each rank, about what part of its tile lies in the triangle or in the blocks on the diagonal."""
        major, minor = (rows, columns) if self is Triangle.LOWER else (columns, rows)
        edges = np.linspace(0, extent, _BINS + 1)
        in_bin = np.diff([_share_below(part, edges) for part in major.parts])
        up_to_bin = np.array([_share_below(part, edges[1:]) for part in minor.parts])
        shares: NDArray[np.float64] = np.einsum("rb,rb->r", in_bin[major.choice], up_to_bin[minor.choice])
        return shares

    def _oriented(self, region: Region) -> Region:
        return region if self is Triangle.LOWER else (*region[:-2], region[-1], region[-2])


def _share_below(indices: IndexSet, points: NDArray[np.float64]) -> NDArray[np.float64]:
    if not indices:
        return np.zeros(len(points))
    edges = np.array(indices.edges)
    below = np.cumsum(np.diff(edges, prepend=0) * (np.arange(len(edges)) % 2))
    shares: NDArray[np.float64] = np.interp(points, edges, below) / indices.size
    return shares


class Rectangles(NamedTuple):
    """Equal rectangles at even distances."""

    first: Shape  # its coordinates
    shape: Shape
    repeats: tuple[tuple[int, Shape], ...] = ()  # for each batch axis that they make: a count, and the step

    def of(self, view: View, row: int | None = ROW, column: int | None = COLUMN) -> View:
        """The rectangles in the view's last two axes, by these coordinates. An axis without one stays whole."""
        *batch, down, across = view.strides

        def offset(place: Shape) -> int:
            return (0 if row is None else place[row] * down) + (0 if column is None else place[column] * across)

        sides = (old if cut is None else new for old, new, cut in zip(view.shape[-2:], self.shape, (row, column)))
        shape = *view.shape[:-2], *(count for count, _ in self.repeats), *sides
        strides = *batch, *(offset(step) for _, step in self.repeats), down, across
        return View(view.offset + offset(self.first), shape, strides)

    def singly(self) -> Iterator["Rectangles"]:
        steps = np.array([step for _, step in self.repeats], np.int64).reshape(-1, len(self.first))
        for index in product(*(range(count) for count, _ in self.repeats)):
            yield Rectangles(tuple((self.first + np.array(index, np.int64) @ steps).tolist()), self.shape)


class Staircase:
    """The part of a tile that lies in a triangle. The tile's indices ascend, so its edge is a staircase.

    The methods speak of a lower triangle; for an upper one, rows and columns swap. A height is a power of two.
    """

    def __init__(self, triangle: Triangle, rows: IndexSet, columns: IndexSet) -> None:
        self.triangle, self.rows, self.columns = triangle, rows, columns
        self._way = 1 if triangle is Triangle.LOWER else -1
        major, minor = (indices.members() for indices in (rows, columns)[:: self._way])
        self.length = len(major)
        # For each row, the number of columns left of the diagonal, and that with the diagonal.
        self._left, self._ends = (np.searchsorted(minor, major, side) for side in ("left", "right"))

    def exactly(self) -> list[Rectangles]:
        """All of it, and nothing else."""
        height = 1 << self.length.bit_length()
        return self.inner_blocks(height) + self.within_diagonal_blocks(height)

    def block_rows(self, height: int) -> list[Rectangles]:
        """Each is an inner block and the diagonal block beside it."""
        firsts, heights = self._cut(height)
        return self._batched(firsts, heights, 0 * firsts, self._ends[firsts + heights - 1], height, depth=0)

    def inner_blocks(self, height: int) -> list[Rectangles]:
        """They lie wholly in the triangle."""
        firsts, heights = self._cut(height)
        return self._batched(firsts, heights, 0 * firsts, self._left[firsts], height, depth=0)

    def halved_blocks(self, height: int) -> list[Rectangles]:
        """They cover what the inner blocks do, in one batch for each halving of the rows."""
        firsts, _ = self._cut(height)
        heights = np.where(firsts, firsts & -firsts, self.length)
        columns = np.where(firsts, self._left[np.maximum(firsts - heights, 0)], 0), self._left[firsts]
        return self._batched(firsts, np.minimum(heights, self.length - firsts), *columns, height, depth=1)

    def diagonal_blocks(self, height: int) -> list[Rectangles]:
        """They cover the rest, and more. No two have a column in common."""
        firsts, heights = self._cut(height)
        return self._batched(firsts, heights, self._left[firsts], self._ends[firsts + heights - 1], height, depth=1)

    def packed_shape(self, height: int) -> Shape:
        """Of a buffer for all diagonal blocks."""
        return (min(height, self.length), int(self._ends[-1] - self._left[0]))[:: self._way]

    def within_diagonal_blocks(self, height: int) -> list[Rectangles]:
        """The diagonal blocks' part of the triangle.

        Blocks of rows are halved again and again. Each lower half adds the columns that its first row has beyond the
        first row of the upper half. So there is one rectangle for each row, and one batch of them for each halving.
        """
        rows = np.arange(self.length)
        is_first = rows % height == 0
        heights = np.where(is_first, height, rows & -rows)
        starts = np.where(is_first, self._left, self._ends[np.maximum(rows - heights, 0)])
        return self._batched(rows, np.minimum(heights, self.length - rows), starts, self._ends, height, depth=3)

    def _cut(self, height: int) -> tuple[_Table, _Table]:
        firsts = np.arange(0, self.length, height)
        return firsts, np.minimum(height, self.length - firsts)

    def _batched(
        self, rows: _Table, heights: _Table, starts: _Table, stops: _Table, block: int, depth: int
    ) -> list[Rectangles]:
        """Those that are not empty, with at most `depth` batch axes."""
        pairs = (heights, stops - starts), (rows, starts), (rows % block, starts - self._left[0])
        table = np.column_stack([column for pair in pairs for column in pair[:: self._way]])[stops > starts]
        if not depth:
            return [Rectangles(tuple(row[2:]), tuple(row[:2])) for row in table.tolist()]
        table = table[np.lexsort(table[:, :2].T)]
        groups = np.split(table, np.flatnonzero(np.diff(table[:, :2], axis=0).any(axis=1)) + 1)
        alike = {Rectangles((), tuple(group[0, :2].tolist())): group[:, 2:] for group in groups if len(group)}
        for _ in range(depth):
            firsts = defaultdict(list)
            for like, places in alike.items():
                for first, repeats in _even_runs(places):
                    firsts[like._replace(repeats=repeats + like.repeats)].append(first)
            alike = {like: np.array(places) for like, places in firsts.items()}
        return [like._replace(first=tuple(first)) for like, places in alike.items() for first in places.tolist()]


def _even_runs(places: _Table) -> Iterator[tuple[_Table, tuple[tuple[int, Shape], ...]]]:
    """Each run of places at even distances, as its first, and its count and step unless it is a single one."""
    steps = np.diff(places, axis=0)
    ends = np.append(np.flatnonzero((steps[1:] != steps[:-1]).any(axis=1)) + 1, len(steps))
    first = 0
    while first < len(steps):
        last = int(ends[np.searchsorted(ends, first, "right")])
        yield places[first], ((last - first + 1, tuple(steps[first].tolist())),)
        first = last + 1
    if first < len(places):
        yield places[first], ()
