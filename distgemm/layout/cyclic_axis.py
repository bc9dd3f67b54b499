"""One axis of a block-cyclic array, or of a slice of one."""

from typing import NamedTuple

from distgemm.layout.indices import EMPTY, IndexSet


class CyclicAxis(NamedTuple):
    """An axis on `owners` processes: `first` indices on process `source`, then blocks of `block` in turn.

    A process is named by its place along the grid. One beyond the grid has place -1, and holds nothing.
    """

    first: int
    block: int
    source: int
    owners: int

    def count_below(self, index: int, place: int) -> int:
        """How many indices below `index` the process holds, as NUMROC counts them."""
        if place < 0:
            return 0
        if self.owners == 1:
            return index
        turn = (place - self.source) % self.owners
        rounds, rest = divmod(max(index - self.first, 0), self.block * self.owners)
        last = min(max(rest - (turn - 1) % self.owners * self.block, 0), self.block)
        return (0 if turn else min(self.first, index)) + rounds * self.block + last

    def indices(self, extent: int, place: int) -> IndexSet:
        if place < 0:
            return EMPTY
        if self.owners == 1:
            return IndexSet.span(0, extent)
        turn = (place - self.source) % self.owners
        starts = range(self.first + (turn - 1) % self.owners * self.block, extent, self.owners * self.block)
        blocks = IndexSet.blocks(starts, self.block, extent)
        return blocks if turn else IndexSet.union([IndexSet.span(0, min(self.first, extent)), blocks])

    def starting_at(self, start: int) -> "CyclicAxis":
        """The axis of a slice. On one process it stays as it is, so that all slices share their plans."""
        if self.owners == 1:
            return self
        if start < self.first:
            return CyclicAxis(self.first - start, self.block, self.source, self.owners)
        passed, within = divmod(start - self.first, self.block)
        return CyclicAxis(self.block - within, self.block, (self.source + 1 + passed) % self.owners, self.owners)
