"""PBLAS's submatrices, as a layout and a place in the local array."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from distgemm.layout.distribution import Axis, Distribution
from distgemm.layout.indices import IndexSet, Shape
from distgemm.layout.layouts import Layout, Pieces
from distgemm.quantities import ceil_div

REPLICATED = -1  # as a source process: every process along the axis holds all of it


class Dealing(NamedTuple):
    """An axis dealt to `owners` processes in turn, from `source` on: `first` indices, then blocks of `block`."""

    extent: int
    first: int
    block: int
    source: int
    owners: int

    def count(self, place: int) -> int:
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

    def part(self, start: int, extent: int, place: int) -> tuple["Dealing", int]:
        """How `extent` indices from `start` on are dealt, and where this process's begin among those it holds.

        Of a replicated axis each process stands for one run, so that no index has two holders.
        """
        if self.source == REPLICATED:
            run = max(ceil_div(extent, self.owners), 1)
            return Dealing(extent, run, run, 0, self.owners), start + place * run
        first, source = self.first - start, self.source
        if first <= 0:
            passed, within = divmod(-first, self.block)
            first, source = self.block - within, (source + 1 + passed) % self.owners
        return Dealing(extent, first, self.block, source, self.owners), self._replace(extent=start).count(place)

    def all_at(self, place: int) -> "Dealing":
        return self._replace(first=self.extent, source=place)


@dataclass(frozen=True)
class Submatrix(Layout):
    """A batch of one matrix, on ranks that fill the grid row by row."""

    rows: Dealing
    columns: Dealing

    def _global_shape(self, pieces: Pieces) -> Shape:
        return 1, self.rows.extent, self.columns.extent

    def _distribute(self, shape: Shape, everyone: Sequence[Layout]) -> Distribution:
        places = zip(*(divmod(rank, self.columns.owners) for rank in range(len(everyone))))
        axes = [Axis.of(each, axis.indices) for axis, each in zip((self.rows, self.columns), places)]
        return Distribution(shape, [Axis.same(IndexSet.span(0, 1), len(everyone)), *axes])
