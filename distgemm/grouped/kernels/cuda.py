"""The sources, tables and grids of the GPU's kernels for blocks. Nothing here needs a GPU."""

import struct
from functools import cache
from typing import NamedTuple

import numpy as np

from distgemm.backends.cuda.jit.sources import KERNELS, Source, specialised
from distgemm.backends.cuda.kernels.operands import OPERANDS, Operands, Types, fragments_text, has_fragments
from distgemm.backends.cuda.kernels.tiles import FRAGMENT, cut, tile_shapes
from distgemm.cluster.cards import CardSpec
from distgemm.grouped.operations import CopyBlocks, MultiplyBlocks
from distgemm.grouped.tables import Blocks, Column, Products, bounds, constant, grouped_by, ranges, take
from distgemm.layout.view import View
from distgemm.problem.elements import ElementType
from distgemm.problem.precision import Precision, addend_type
from distgemm.problem.refs import Ref
from distgemm.quantities import ceil_div

_THREADS, _WARP, _PLAIN_TILE = 128, 32, 16
_DEPTH_STEP = 256  # terms; blocks that differ by fewer keep their order, and so their places in the caches
_TILE_BYTES = 88  # of a Tile in operands.cuh
_TABLES = struct.Struct(f"{OPERANDS.size}x 3q")


class WarpWork(NamedTuple):
    """How warps make the smallest blocks alone."""

    side: int  # fragments
    depth: int  # fragments along k that are loaded at once
    run: int  # blocks for each warp
    warp_threads: int
    warps_per_sm: int


class Grid(NamedTuple):
    """One launch, over consecutive tiles."""

    source: Source
    blocks: int
    first: int
    tiles: int


class Design(NamedTuple):
    operands: Operands
    table: Column  # the tiles, and then the terms
    grids: list[Grid]

    def words(self, grid: Grid, address: int) -> bytearray:
        """The kernel's parameter, less its operands, for a copy of the table at `address`."""
        tiles = sum(each.tiles for each in self.grids)
        return bytearray(_TABLES.pack(address + grid.first * _TILE_BYTES, address + tiles * _TILE_BYTES, grid.tiles))


def warp_work(type_: ElementType) -> WarpWork:
    """The fastest of those tried on Hopper."""
    return WarpWork(3, 1, 2, 64, 12) if type_.is_complex else WarpWork(4, 2, 2, 64, 16)


def uses_tensor_cores(precision: Precision, card: CardSpec | None) -> bool:
    return card is not None and has_fragments(card) and precision.a is precision.b


@cache
def plain_source(
    a: ElementType, b: ElementType, dest: ElementType, sums: ElementType, finish: ElementType, copies: bool
) -> Source:
    types = {"TypeA": a, "TypeB": b, "Dest": dest, "Sums": sums, "Finish": finish}
    constants = {"THREADS": _THREADS, "TILE": _PLAIN_TILE, "COPIES": copies}
    return Source(
        specialised([KERNELS + "operands.cuh", "grouped/kernels/blocks.cu"], types, constants), "grouped", _THREADS
    )


@cache
def tensor_sources(types: Types) -> tuple[Source, Source]:
    """For tiles that take a block, and for those that take a warp."""
    work = warp_work(types.input)
    constants = {field.upper(): value for field, value in work._asdict().items()}
    shape = tile_shapes(types.input)[0]
    text = f"#define SHAPE {shape.text}\n" + fragments_text(
        [KERNELS + "tiles.cuh", "grouped/kernels/table.cu"], types, constants
    )
    return Source(text, "by_blocks", shape.threads, shape.shared_bytes(types)), Source(
        text, "by_warps", work.warp_threads
    )


def design(operation: MultiplyBlocks | CopyBlocks, precision: Precision, card: CardSpec | None) -> Design:
    """Without a card, for the kernel that runs on any."""
    if isinstance(operation, CopyBlocks):
        source, dest = operation.source, operation.dest
        products, is_scaled = Products(source, source, dest, constant(1, dest.length), source), False
    else:
        products, is_scaled = operation.products, operation.scaled
    if 2 * np.count_nonzero(abs(products.dest.row_stride) < abs(products.dest.column_stride)) > products.dest.length:
        products = products.transposed  # the kernels write along rows
    a, b, dest, counts, c = products
    operands, type_ = Operands(_whole(a), _whole(b), c and _whole(c), _whole(dest), is_scaled), dest.buffer.type

    if (copies := isinstance(operation, CopyBlocks)) or not uses_tensor_cores(precision, card):
        # A copy computes nothing, but its arithmetic has to compile for its own type.
        sums, finish = (addend_type(type_),) * 2 if copies else (precision.sums, precision.finish)
        tiles = _cut(dest, np.arange(dest.length), _PLAIN_TILE, _PLAIN_TILE)
        plain, count = plain_source(a.buffer.type, b.buffer.type, type_, sums, finish, copies), len(tiles.blocks)
        return Design(operands, _table(products, tiles), [Grid(plain, ceil_div(count * _WARP, _THREADS), 0, count)])

    (by_blocks, by_warps), work = tensor_sources(Types(precision.a, type_, precision.finish)), warp_work(precision.a)
    is_large = np.maximum(dest.rows, dest.columns) > FRAGMENT * work.side
    large, small = np.flatnonzero(is_large), np.flatnonzero(~is_large)
    # The longest sums start first, so that the card does not wait for one at the end.
    longest_first, _ = grouped_by(-np.diff(bounds(a.columns)[bounds(counts)])[large] // _DEPTH_STEP)
    order = np.append(large[longest_first], small) if len(large) else small
    tiles = _cut(dest, order, *tile_shapes(precision.a)[0].extents)
    shared, blocks = len(tiles.blocks) - len(small), ceil_div(len(small) * _WARP, work.run * by_warps.threads)
    grids = Grid(by_blocks, shared, 0, shared), Grid(by_warps, blocks, shared, len(small))
    return Design(operands, _table(products, tiles), [each for each in grids if each.tiles])


def _whole(blocks: Blocks) -> Ref:
    """The buffer from its start, whence the blocks' offsets count."""
    return blocks.buffer.seen_as(View(0, (), ()))


class _Tiles(NamedTuple):
    blocks: Column  # the one that each is a part of
    corners: Column  # pairs of top and left
    extents: Column  # pairs of rows and columns


def _pairs(low: Column, high: Column) -> Column:
    """Two 32-bit fields as one word."""
    return low & 0xFFFFFFFF | high << 32


def _cut(dest: Blocks, order: Column, most_rows: int, most_columns: int) -> _Tiles:
    rows, columns = take(dest.rows, order), take(dest.columns, order)
    if rows.max() <= most_rows and columns.max() <= most_columns:
        return _Tiles(order, constant(0, len(order)), _pairs(rows, columns))
    (down, height), (across, width) = cut(rows, most_rows), cut(columns, most_columns)
    counts = down * across
    order, rows, columns, height, width, across = (
        x.repeat(counts) for x in (order, rows, columns, height, width, across)
    )
    row, column = np.divmod(ranges(0 * counts, counts), across)
    top, left = row * height, column * width
    return _Tiles(order, _pairs(top, left), _pairs(np.minimum(height, rows - top), np.minimum(width, columns - left)))


def _table(products: Products, tiles: _Tiles) -> Column:
    """A Tile for each, which has its block's first Term, and then the further Terms."""
    a, b, dest, counts, c = products
    firsts, following = bounds(counts)[:-1], np.full(a.length, -1)
    further = ranges(firsts + 1, counts - 1) if a.length > dest.length else firsts[:0]
    following[further - 1] = np.arange(len(further))

    def strided(*matrices: Blocks) -> list[Column]:
        return [word for each in matrices for word in (each.offset, _pairs(each.row_stride, each.column_stride))]

    terms, own_terms = [*strided(a, b), _pairs(a.columns, following)], firsts[tiles.blocks]
    words = [
        *(each[own_terms] for each in terms),
        *(each[tiles.blocks] for each in strided(dest, c or dest)),
        *tiles[1:],
    ]
    table = np.empty(len(words) * len(own_terms) + len(terms) * len(further), np.int64)
    head, tail = np.split(table, [len(words) * len(own_terms)])
    head.reshape(-1, len(words))[...] = np.array(words).T
    tail.reshape(-1, len(terms))[...] = np.array([each[further] for each in terms]).T
    return table
