"""The shapes of a block's tile in tiles.cuh. Nothing here needs a GPU."""

from typing import NamedTuple

from distgemm.backends.cuda.kernels.operands import Types
from distgemm.backends.rules import Figure
from distgemm.problem.elements import ElementType
from distgemm.quantities import ceil_div, round_up

FRAGMENT = 8  # rows, and columns


class TileShape(NamedTuple):
    """The parameters of `TileShape` in tiles.cuh."""

    down: int  # warps
    across: int
    tm: int  # fragments of each warp
    tn: int
    slab: int  # terms
    stages: int
    blocks_per_sm: int

    @property
    def extents(self) -> tuple[int, int]:
        return FRAGMENT * self.down * self.tm, FRAGMENT * self.across * self.tn

    @property
    def threads(self) -> int:
        return 32 * self.down * self.across

    @property
    def text(self) -> str:
        return f"TileShape<{', '.join(map(str, self))}>"

    def shared_bytes(self, types: Types) -> int:
        """For the slabs, whose place the sums take at the end."""
        rows, columns = self.extents
        slabs = self.stages * (rows + columns) * (self.slab + 4) * types.input.size
        return max(slabs, rows * (columns + 8) * types.finish.size)


def tile_shapes(type_: ElementType) -> list[TileShape]:
    """The fastest of those tried on Hopper. The first is the best for any extents."""
    if type_.is_complex:
        return [TileShape(2, 2, 3, 3, 8, 2, 4), TileShape(2, 2, 4, 4, 16, 2, 2)]
    return [TileShape(2, 2, 4, 4, 16, 2, 4), TileShape(3, 2, 2, 3, 16, 3, 5), TileShape(2, 2, 6, 3, 16, 2, 4)]


def cut(extent: Figure, longest: int) -> tuple[Figure, Figure]:
    """The fewest tiles along an axis that is not empty, and the length in whole fragments that evens them out."""
    count = ceil_div(extent, longest)
    return count, round_up(ceil_div(extent, count), FRAGMENT)
