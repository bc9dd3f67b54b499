"""The source, table, arguments and grid of the GPU's kernel for blocks. Nothing here needs a GPU."""

from typing import NamedTuple

import numpy as np

from distgemm.backends.cuda.jit.sources import Source, specialised
from distgemm.backends.protocols import Frame
from distgemm.grouped.operations import CopyBlocks, MultiplyBlocks
from distgemm.grouped.tables import Blocks, Column, bounds, constant
from distgemm.problem.precision import Precision, addend_type
from distgemm.quantities import ceil_div

_THREADS, _WARP, _TILE = 128, 32, 16
TABLE, _SCALARS, _WORDS = 4, 10, 14  # places in the kernel's parameter, and its length
_BLOCK_WORDS, _TERM_WORDS = 11, 7


class Design(NamedTuple):
    source: Source
    words: Column  # the kernel's parameter, without addresses and scalars
    table: Column
    blocks: int


def _operands(operation: MultiplyBlocks | CopyBlocks) -> tuple[Blocks | None, Blocks | None, Blocks | None, Blocks]:
    """A, B, C and the destination."""
    if isinstance(operation, CopyBlocks):
        return None, None, operation.source, operation.dest
    a, b, dest, _, c = operation.products
    return a, b, c, dest


def _strided(blocks: Blocks) -> tuple[Column, Column, Column]:
    return blocks.offset, blocks.row_stride, blocks.column_stride


def design(operation: MultiplyBlocks | CopyBlocks, precision: Precision) -> Design:
    a, b, c, dest = operands = _operands(operation)
    if isinstance(operation, MultiplyBlocks):
        counts, scaled, sums, finish = operation.products.counts, operation.scaled, precision.sums, precision.finish
    else:  # a copy computes nothing, but its arithmetic has to compile for its own type
        counts, scaled = constant(0, dest.length), False
        sums = finish = addend_type(dest.buffer.type)
    tiles = -(-dest.rows // _TILE) * -(-dest.columns // _TILE)
    firsts = bounds(tiles)[:-1], bounds(counts)[:-1]
    blocks = np.column_stack([dest.rows, dest.columns, *firsts, counts, *_strided(dest), *_strided(c or dest)])
    terms = [np.column_stack([a.columns, *_strided(a), *_strided(b)]).ravel()] if a and b else []
    table = np.concatenate([np.repeat(np.arange(dest.length), tiles), blocks.ravel(), *terms])

    words, total = np.zeros(_WORDS, np.int64), int(tiles.sum())
    conjugated = sum(each.buffer.conjugated << place for place, each in enumerate(operands) if each)
    words[TABLE + 1 : _SCALARS] = total, dest.length, conjugated, scaled, c is not None
    types = {f"Type{name}": (each or dest).buffer.type for name, each in zip("ABD", (a, b, dest))}
    types |= {"Sums": sums, "Finish": finish}
    sizes = {
        "THREADS": _THREADS,
        "TILE": _TILE,
        "WORDS": _WORDS,
        "BLOCK_WORDS": _BLOCK_WORDS,
        "TERM_WORDS": _TERM_WORDS,
    }
    source = Source(specialised(["grouped/kernels/blocks.cu"], types, sizes), "grouped", _THREADS)
    return Design(source, words, table, ceil_div(total * _WARP, _THREADS))


def set_arguments(words: Column, operation: MultiplyBlocks | CopyBlocks, frame: Frame) -> None:
    words[:TABLE] = [frame.addresses[each.buffer.buffer] if each else 0 for each in _operands(operation)]
    words[_SCALARS:].view(np.complex128)[:] = frame.alpha, frame.beta
