"""The block's tile in tiles.cuh. Nothing here needs a GPU."""

from collections.abc import Mapping
from typing import NamedTuple

from distgemm.backends.cuda.jit.sources import KERNELS, Source
from distgemm.backends.cuda.kernels.operands import Types, fragments_text
from distgemm.backends.rules import Figure
from distgemm.problem.elements import ElementType
from distgemm.quantities import ceil_div, round_up

FRAGMENT = 8  # rows, and columns


class TileShape(NamedTuple):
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

    def source(self, file: str, name: str, types: Types, constants: Mapping[str, int]) -> Source:
        (rows, columns), size = self.extents, types.input.size
        slabs = (rows + columns) * (self.slab + 4) * size
        shared_bytes = max(self.stages * slabs, rows * (columns + 8) * types.finish.size)
        own = {field.upper(): value for field, value in self._asdict().items()} | {"SHARED_BYTES": shared_bytes}
        text = fragments_text([KERNELS + "tiles.cuh", file], types, own | dict(constants))
        return Source(text, name, 32 * self.down * self.across, shared_bytes)


def tile_shape(type_: ElementType) -> TileShape:
    """The fastest of those tried on an H100."""
    return TileShape(2, 2, 3, 3, 8, 3, 4) if type_.is_complex else TileShape(2, 2, 4, 4, 16, 2, 4)


def cut(extent: Figure, longest: int) -> tuple[Figure, Figure]:
    """The fewest tiles along an axis that is not empty, and the length in whole fragments that evens them out."""
    count = ceil_div(extent, longest)
    return count, round_up(ceil_div(extent, count), FRAGMENT)
