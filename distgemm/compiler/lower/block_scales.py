"""The conversion of a factor's tile by scales that each hold for one block of it."""

from collections.abc import Iterator
from itertools import groupby, product
from typing import NamedTuple

import numpy as np

from distgemm.ir.builder import LocalTile
from distgemm.ir.operations import ApplyEpilog
from distgemm.layout.indices import IndexSet, Shape
from distgemm.layout.view import View
from distgemm.problem.refs import EpilogTerms, Ref


class _Run(NamedTuple):
    """Consecutive blocks of which a tile has equally many indices."""

    position: int  # of its first index, in the tile
    first_block: int  # its position among those that the tile touches
    blocks: int
    width: int


def scaled_copies(source: Ref, scales: Ref, blocks: Shape, dest: LocalTile) -> Iterator[ApplyEpilog]:
    """dest = source · scales. `scales` has the blocks that the tile touches, and `blocks` is their shape."""
    *batch, _, _ = source.view.shape
    for down, across in product(*map(runs_of, dest.region[-2:], blocks[-2:])):
        shape = *batch, down.blocks, down.width, across.blocks, across.width

        def cut(ref: Ref, down: _Run = down, across: _Run = across, shape: Shape = shape) -> Ref:
            *steps, row, column = ref.view.strides
            offset = ref.view.offset + down.position * row + across.position * column
            return ref.seen_as(View(offset, shape, (*steps, down.width * row, row, across.width * column, column)))

        row, column = scales.view.strides[-2:]
        offset = scales.view.offset + down.first_block * row + across.first_block * column
        repeated = scales.seen_as(View(offset, shape, (*(0 for _ in batch), row, 0, column, 0)))
        yield ApplyEpilog(cut(source), cut(dest.ref), EpilogTerms(a_scale=repeated))


def runs_of(indices: IndexSet, length: int) -> Iterator[_Run]:
    position = block = 0
    for width, equal in groupby(np.unique(indices.members() // length, return_counts=True)[1].tolist()):
        count = len(list(equal))
        yield _Run(position, block, count, width)
        position, block = position + count * width, block + count
