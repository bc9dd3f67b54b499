"""PBLAS's submatrices, as a layout and a place in the local array."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from distgemm.layout.distribution import Axis, Distribution
from distgemm.layout.indices import IndexSet, Shape
from distgemm.layout.layouts import Layout, Pieces
from distgemm.quantities import ceil_div

REPLICATED = -1  # as a source process: every process along the axis holds all of it


class CyclicAxis(NamedTuple):
    """A block-cyclic axis on `owners` processes: `first` indices on process `source`, then blocks of `block`."""

    extent: int
    first: int
    block: int
    source: int
    owners: int

    def local_extent(self, place: int) -> int:
        """How many indices the process at `place` holds, as NUMROC counts them."""
        turn = (place - self.source) % self.owners
        rounds, rest = divmod(max(self.extent - self.first, 0), self.block * self.owners)
        last = min(max(rest - (turn - 1) % self.owners * self.block, 0), self.block)
        return (0 if turn else min(self.first, self.extent)) + rounds * self.block + last

    def indices(self, place: int) -> IndexSet:
        if self.owners == 1:
            return IndexSet.span(0, self.extent)
        turn = (place - self.source) % self.owners
        starts = range(self.first + (turn - 1) % self.owners * self.block, self.extent, self.owners * self.block)
        blocks = [(start, min(start + self.block, self.extent)) for start in starts]
        return IndexSet.of(blocks if turn else [(0, min(self.first, self.extent)), *blocks])

    def part(self, start: int, extent: int, place: int) -> tuple["CyclicAxis", int]:
        """The axis of the `extent` indices from `start` on, and their offset in this process's local array.

        Of a replicated axis each process stands for one run, so that no index has two holders. An axis on one process
        is one run too, so that submatrices which differ only in their start share a plan.
        """
        if self.source == REPLICATED or self.owners == 1:
            run = max(ceil_div(extent, self.owners), 1)
            return CyclicAxis(extent, run, run, 0, self.owners), start + place * run
        first, source = self.first - start, self.source
        if first <= 0:
            passed, within = divmod(-first, self.block)
            first, source = self.block - within, (source + 1 + passed) % self.owners
        before = CyclicAxis(start, self.first, self.block, self.source, self.owners)
        return CyclicAxis(extent, first, self.block, source, self.owners), before.local_extent(place)

    def all_at(self, place: int) -> "CyclicAxis":
        """The axis with every index on the process at `place`."""
        return self._replace(first=self.extent, source=place)


@dataclass(frozen=True)
class Submatrix(Layout):
    """A batch of one matrix, on ranks that fill the grid row by row."""

    rows: CyclicAxis
    columns: CyclicAxis

    def _global_shape(self, pieces: Pieces) -> Shape:
        return 1, self.rows.extent, self.columns.extent

    def _local_shape(self, shape: Shape, rank: int, ranks: int) -> Shape:
        row, column = divmod(rank, self.columns.owners)
        return 1, self.rows.local_extent(row), self.columns.local_extent(column)

    def _distribute(self, shape: Shape, everyone: Sequence[Layout]) -> Distribution:
        places = zip(*(divmod(rank, self.columns.owners) for rank in range(len(everyone))))
        axes = [Axis.of(each, axis.indices) for axis, each in zip((self.rows, self.columns), places)]
        return Distribution(shape, [Axis.same(IndexSet.span(0, 1), len(everyone)), *axes])
