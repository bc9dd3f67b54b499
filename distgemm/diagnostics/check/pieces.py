"""A layout of each family, and the indices that it gives a rank, worked out apart from the library's index sets."""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from distgemm.diagnostics.check.oracle import Indices
from distgemm.layout.block_cyclic import BlockCyclic
from distgemm.layout.indices import Shape
from distgemm.layout.layouts import Box, Layout, Partial, Replicated, Root, Sharded

_BLOCK = 48, 40


class Family(Enum):
    REPLICATED = auto()
    ROOT = auto()
    FIRST_AXIS = auto()  # sharded along it
    LAST_AXIS = auto()
    BLOCK_CYCLIC = auto()
    BOX = auto()
    PARTIAL = auto()


class Piece(NamedTuple):
    layout: Layout
    indices: Indices | None  # None if the rank passes no array


def piece_for(family: Family, shape: Shape, rank: int, grid: tuple[int, int]) -> Piece:
    """The piece of one rank of a grid. Block-cyclic arrays and boxes are matrices."""
    ranks, whole = grid[0] * grid[1], [np.arange(extent) for extent in shape]
    match family:
        case Family.REPLICATED:
            return Piece(Replicated(), whole)
        case Family.PARTIAL:
            return Piece(Partial(), whole)
        case Family.ROOT:
            return Piece(Root(ranks - 1), whole if rank == ranks - 1 else None)
        case Family.FIRST_AXIS | Family.LAST_AXIS:
            axis = 0 if family is Family.FIRST_AXIS else len(shape) - 1
            whole[axis] = np.array_split(whole[axis], ranks)[rank]
            return Piece(Sharded(axis), whole)
        case Family.BLOCK_CYCLIC:
            axes = zip(whole, _BLOCK, grid, divmod(rank, grid[1]))
            return Piece(BlockCyclic(grid, _BLOCK), [i[i // block % count == own] for i, block, count, own in axes])
        case Family.BOX:
            place = divmod(ranks - 1 - rank, grid[1])
            spans = [np.array_split(i, count)[own] for i, count, own in zip(whole, grid, place)]
            start = tuple(int(span[0]) if len(span) else 0 for span in spans)
            return Piece(Box(shape, start, tuple(map(len, spans))), spans)
