"""The variants of elementwise.cu, and how it walks over strided arrays. Nothing here needs a GPU."""

from collections.abc import Sequence
from enum import StrEnum
from functools import cache
from math import prod
from typing import NamedTuple

from distgemm.backends.cuda.jit.sources import KERNELS, Source, specialised
from distgemm.layout.view import View, merge_axes
from distgemm.problem.elements import ElementType
from distgemm.quantities import ceil_div

AXES, THREADS = 6, 256
OPERAND_TYPES = ("Dest", "Source", "C", "Bias", "AScale", "BScale", "DScale")
# Where the fields of the kernel's Arguments start, in words. The operands' addresses come first.
STRIDES = len(OPERAND_TYPES)
EXTENTS = STRIDES + len(OPERAND_TYPES) * AXES
AXIS_COUNT, CONJUGATED, PER_ROW, ITEMS, PARTS, PART_STRIDE, SCALARS = range(EXTENTS + AXES, EXTENTS + AXES + 7)
WORDS = SCALARS + 6

_SMALLEST_TILED_EXTENT = 16


class Walk(StrEnum):
    """The kernel's entry points. Only a conversion has the last two."""

    ROWS = "by_rows"
    TILES = "by_tiles"
    TABLES = "by_tables"


class Elementwise(NamedTuple):
    """Everything that the kernel is compiled for. No extent or stride bears on it."""

    types: tuple[ElementType | None, ...]  # the first of OPERAND_TYPES
    math: ElementType | None = None  # None for a conversion
    wraps: bool = False
    accumulates: bool = False
    scaled: bool = False
    gained: bool = False
    activation: str | None = None
    is_strict: bool = False


class Traversal(NamedTuple):
    """One launch's way over its operands. Axis 0 is the destination's fastest."""

    walk: Walk
    shape: Sequence[int]
    strides: list[Sequence[int]]  # for each operand
    per_row: int  # work items along axis 0
    items: int
    blocks: int


@cache
def elementwise_source(kernel: Elementwise) -> Source:
    types = dict.fromkeys(OPERAND_TYPES) | dict(zip(OPERAND_TYPES, kernel.types)) | {"Math": kernel.math}
    constants = {
        "CONVERTS": kernel.math is None and types["Source"] is not None,
        "WRAPS": kernel.wraps,
        "ACCUMULATES": kernel.accumulates,
        "SCALED": kernel.scaled,
        "GAINED": kernel.gained,
        "STRICT": kernel.is_strict,
        "ACTIVATION": (None, "relu", "gelu").index(kernel.activation),
    }
    text = specialised([KERNELS + "elementwise.cu"], types, constants)
    return Source(text, "elementwise", THREADS, is_strict=kernel.is_strict)


def traverse(kernel: Elementwise, views: list[View]) -> tuple[Traversal, list[Sequence[int]]]:
    """The traversal of `views`, and their offsets in each launch. There are several where axes exceed the kernel's."""
    views = merge_axes(views)
    dest_type, source_type = kernel.types[:2]
    assert dest_type is not None
    is_tiled = False
    if kernel.math is None and source_type and (axis := _axis_to_tile(views[1])) is not None:
        last = len(views[0].shape) - 1
        order = [*range(axis), *range(axis + 1, last), axis, last]
        views, is_tiled = [view.permute(order) for view in views], True

    innermost = slice(None, -AXES - 1, -1)
    shape = views[0].shape[innermost]
    strides: list[Sequence[int]] = [view.strides[innermost] for view in views]
    if is_tiled:
        tile = 32 if dest_type.size > 4 else 64
        per_row = ceil_div(shape[0], tile)
        items = per_row * ceil_div(shape[1], tile) * prod(shape[2:])
        traversal = Traversal(Walk.TILES, shape, strides, per_row, items, items)
    else:
        lanes = 16 // max(dest_type.size, source_type.size if source_type else 1)
        per_row = (shape[0] + 2 * lanes - 2) // lanes  # a misaligned row starts with a partial vector
        items = per_row * prod(shape[1:])
        traversal = Traversal(Walk.ROWS, shape, strides, per_row, items, ceil_div(items, THREADS))

    if outer := range(len(views[0].shape) - AXES):
        return traversal, list(zip(*(view.permute(outer).offsets() for view in views)))
    return traversal, [[view.offset for view in views]]


def _axis_to_tile(source: View) -> int | None:
    """The source's fastest axis, if that is not the last one and both are long enough to transpose in tiles."""
    last = fastest = len(source.shape) - 1
    for axis in range(last - 1, -1, -1):
        if 0 < abs(source.strides[axis]) < (abs(source.strides[fastest]) or 2**63):
            fastest = axis
    is_tiled = fastest != last and min(source.shape[fastest], source.shape[last]) >= _SMALLEST_TILED_EXTENT
    return fastest if is_tiled else None
