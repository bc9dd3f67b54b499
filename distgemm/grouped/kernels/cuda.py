"""The sources, tables and grids of the GPU's kernels for blocks. Nothing here needs a GPU."""

import struct
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distgemm.backends.cuda.jit.sources import KERNELS, Source, specialised
from distgemm.backends.cuda.kernels.operands import OPERANDS, Operands, Types, fragments_text, has_fragments
from distgemm.backends.cuda.kernels.tiles import FRAGMENT, cut, tile_shapes
from distgemm.cluster.cards import CardSpec
from distgemm.grouped.operations import CopyBlocks, MultiplyBlocks
from distgemm.grouped.tables import Blocks, Column, Products, bounds, constant, ranges
from distgemm.layout.view import View
from distgemm.problem.elements import ElementType
from distgemm.problem.precision import Precision, addend_type
from distgemm.problem.refs import Ref
from distgemm.quantities import ceil_div

_THREADS, _WARP, _PLAIN_TILE = 128, 32, 16
# As in operands.cuh.
_STRIDED = np.dtype([("offset", "i8"), ("row", "i4"), ("column", "i4")])
_TERM = np.dtype([("a", _STRIDED), ("b", _STRIDED), ("k", "i4"), ("next", "i4")])
_PLACE = [(name, "i4") for name in ("top", "left", "rows", "columns")]
_TILE = np.dtype([("term", _TERM), ("dest", _STRIDED), ("c", _STRIDED), *_PLACE])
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
    table: NDArray[np.uint8]  # the tiles, and then the terms
    grids: list[Grid]

    def words(self, grid: Grid, address: int) -> bytearray:
        """The kernel's parameter, less its operands, for a copy of the table at `address`."""
        tiles = sum(each.tiles for each in self.grids)
        return bytearray(
            _TABLES.pack(address + grid.first * _TILE.itemsize, address + tiles * _TILE.itemsize, grid.tiles)
        )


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
    operands = Operands(_whole(a), _whole(b), c and _whole(c), _whole(dest), is_scaled)
    tiles, terms = _records(products)
    type_ = dest.buffer.type

    if isinstance(operation, CopyBlocks) or not uses_tensor_cores(precision, card):
        # A copy computes nothing, but its arithmetic has to compile for its own type.
        copies = isinstance(operation, CopyBlocks)
        sums, finish = (addend_type(type_),) * 2 if copies else (precision.sums, precision.finish)
        source_ = plain_source(a.buffer.type, b.buffer.type, type_, sums, finish, copies)
        tiles = _cut(tiles, _PLAIN_TILE, _PLAIN_TILE)
        return Design(
            operands, _joined(tiles, terms), [Grid(source_, ceil_div(len(tiles) * _WARP, _THREADS), 0, len(tiles))]
        )

    by_blocks, by_warps = tensor_sources(Types(precision.a, type_, precision.finish))
    work = warp_work(precision.a)
    large = np.flatnonzero(np.maximum(dest.rows, dest.columns) > FRAGMENT * work.side)
    # The longest sums start first, so that the card does not wait for one at the end.
    depths = np.diff(bounds(a.columns)[bounds(counts)])[large]
    shared = _cut(tiles[large[np.argsort(-depths, kind="stable")]], *tile_shapes(precision.a)[0].extents)
    alone = np.delete(tiles, large) if len(large) else tiles
    warps = ceil_div(len(alone), work.run)
    grids = (
        Grid(by_blocks, len(shared), 0, len(shared)),
        Grid(by_warps, ceil_div(warps * _WARP, by_warps.threads), len(shared), len(alone)),
    )
    return Design(operands, _joined(shared, alone, terms), [each for each in grids if each.tiles])


def _whole(blocks: Blocks) -> Ref:
    """The buffer from its start, whence the blocks' offsets count."""
    return blocks.buffer.seen_as(View(0, (), ()))


def _records(products: Products) -> tuple[NDArray[np.void], NDArray[np.void]]:
    """A tile for each whole block, with its first term, and the further terms."""
    a, b, dest, counts, c = products
    edges, tiles = bounds(counts), np.zeros(dest.length, _TILE)
    terms = tiles["term"] if a.length == dest.length else np.empty(a.length, _TERM)
    for records, blocks in (terms["a"], a), (terms["b"], b), (tiles["dest"], dest), (tiles["c"], c or dest):
        records["offset"], records["row"], records["column"] = blocks.offset, blocks.row_stride, blocks.column_stride
    terms["k"], terms["next"], tiles["rows"], tiles["columns"] = a.columns, -1, dest.rows, dest.columns
    if a.length == dest.length:
        return tiles, np.empty(0, _TERM)
    further = ranges(edges[:-1] + 1, counts - 1)
    terms["next"][further - 1] = np.arange(len(further))
    tiles["term"] = terms[edges[:-1]]
    return tiles, terms[further]


def _cut(blocks: NDArray[np.void], most_rows: int, most_columns: int) -> NDArray[np.void]:
    (down, rows), (across, columns) = cut(blocks["rows"], most_rows), cut(blocks["columns"], most_columns)
    counts: Column = down.astype(np.int64) * across
    tiles, (rows, columns, across) = blocks.repeat(counts), (each.repeat(counts) for each in (rows, columns, across))
    row, column = np.divmod(ranges(0 * counts, counts), across)
    tiles["top"], tiles["left"] = row * rows, column * columns
    tiles["rows"] = np.minimum(rows, tiles["rows"] - tiles["top"])
    tiles["columns"] = np.minimum(columns, tiles["columns"] - tiles["left"])
    return tiles


def _joined(*parts: NDArray[np.void]) -> NDArray[np.uint8]:
    return np.concatenate([part.view(np.uint8) for part in parts])
