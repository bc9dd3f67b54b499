"""The kernel for one thin result with a very long k, such as VᴴW of two tall blocks of vectors."""

import struct
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from distgemm.backends.cuda.entries.fragments import FragmentsEntry
from distgemm.backends.cuda.jit.sources import KERNELS, Source
from distgemm.backends.cuda.kernels.operands import OPERANDS, Operands, fragments_text
from distgemm.backends.cuda.kernels.tiles import FRAGMENT
from distgemm.backends.protocols import KERNEL_BUFFER, Frame, Launch
from distgemm.backends.rules import Figure
from distgemm.backends.workload import Workload, either, larger, overlapped, smaller
from distgemm.cluster.machine import Machine
from distgemm.ir.operations import Multiply, Queue
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.quantities import ceil_div, round_up

if TYPE_CHECKING:
    from distgemm.backends.cuda.card import Card

SHORTEST_K = 1 << 15
_THIN_SIDE, _LONGEST_SIDE = 64, 2048
_WARPS, _WARP = 4, 32
_FEWEST_TERMS = 512  # in a part of k
_SM_SHARED_BYTES = 160 << 10  # that the resident blocks may take, on any card with these tensor cores
_ARGUMENTS = struct.Struct(f"{OPERANDS.size}x 13q")
_set_parts = struct.Struct("q").pack_into

# Fitted on an H100.
_BANDWIDTH_SHARE, _CACHE_BANDWIDTH_SHARE, _RATE_SHARE = 1.03, 1.5, 0.7
_VECTOR_SLOWDOWN = 1.3  # the library's matrix-vector kernels are a little faster


class WarpTile(NamedTuple):
    rows: int
    columns: int
    terms: int  # that are fetched at once
    blocks: int  # that an SM holds
    shared_bytes: int  # of one


@cache
def warp_tiles(type_: ElementType) -> list[WarpTile]:
    """Squares up to 16 x 16, one for a single thin side, and the largest that has registers."""

    def tile(rows: int, columns: int, most_blocks: int, depth: int = 1) -> WarpTile:
        slices = max(FRAGMENT // rows, 1)
        terms = depth * max(128, 2048 // rows) // type_.size
        shared_bytes = _WARPS * (rows + columns) * (terms + 4 * slices) * type_.size
        return WarpTile(rows, columns, terms, min(most_blocks, _SM_SHARED_BYTES // shared_bytes), shared_bytes)

    # Wide elements need longer runs of a column, or those that start between two cache lines waste much of them.
    squares = [*(tile(side, side, 6) for side in (1, 2, 4, 8)), tile(16, 16, 6, 2 if type_.size > 4 else 1)]
    return [*squares, tile(32, 8, 5), tile(32, 16 if type_.is_complex else 32, 4)]


@cache
def source_of(type_: ElementType) -> Source:
    tiles, threads = warp_tiles(type_), _WARPS * _WARP
    text = fragments_text([KERNELS + "skinny.cu"], FragmentsEntry.types(type_), {"THREADS": threads})
    entries = "".join(f"ENTRY{tuple(tile[:4])}\n" for tile in tiles)
    return Source(text + entries, "skinny", threads, max(tile.shared_bytes for tile in tiles))


class _Grid(NamedTuple):
    tile: WarpTile
    tiles: int
    parts: int


class SkinnyEntry(FragmentsEntry):
    """The whole card shares k, and reads each operand once."""

    name = "skinny"
    example = el.FLOAT64, (1, 5, 3, 2_000_003)

    def suits(self, a: ElementType, b: ElementType, batch: Figure, m: Figure, n: Figure, k: Figure) -> Figure:
        is_long = k >= SHORTEST_K
        if is_long is False or not self.takes_types(a, b):
            return False
        is_thin = ((m <= _THIN_SIDE) | (n <= _THIN_SIDE)) & (m <= _LONGEST_SIDE) & (n <= _LONGEST_SIDE)
        return is_long & is_thin & (batch == 1)

    def applies(self, product: Multiply) -> bool:
        return super().applies(product) and self.workspace_bytes(product) <= self.setup.config.workspace

    def seconds(self, work: Workload, machine: Machine) -> Figure:
        long, short = larger(work.m, work.n), smaller(work.m, work.n)
        rows, columns = warp_tiles(work.a)[-1][:2]
        rows, columns = either(long <= 16, round_up(long, FRAGMENT), rows), either(short <= 8, FRAGMENT, columns)
        columns = either(long <= 16, rows, columns)
        down, across = ceil_div(long, rows), ceil_div(short, columns)
        flops = down * across * rows * columns * work.k * work.a.flops_per_term * either(long <= 4, long / 8, 1)
        fetched = (long * across + short * down) * work.k * work.a.size  # from the L2 cache
        moving = larger(either(down * across > 1, fetched / _CACHE_BANDWIDTH_SHARE, 0), work.nbytes / _BANDWIDTH_SHARE)
        multiplying = flops / (_RATE_SHARE * machine.gemm_rates["float64"])
        seconds = overlapped(multiplying, moving / machine.memory_bandwidth)
        return seconds * either((short == 1) & (long > 4), _VECTOR_SLOWDOWN, 1) + machine.operation_latency

    def _grid(self, product: Multiply) -> _Grid:
        """One wave of blocks, unless the tiles alone are more."""
        _, m, n, k = product.extents
        m, n, (*squares, thin, wide) = max(m, n), min(m, n), warp_tiles(product.a.type)
        tile = next((each for each in squares if m <= each.rows), thin if n <= thin.columns else wide)
        tiles = ceil_div(m, tile.rows) * ceil_div(n, tile.columns)
        return _Grid(tile, tiles, max(1, min(tile.blocks * self.setup.card.sm_count // tiles, k // _FEWEST_TERMS)))

    def workspace_bytes(self, product: Multiply) -> int:
        return self._grid(product).parts * product.dest.view.size * (16 if product.a.type.is_complex else 8)

    def bind(self, product: Multiply, card: "Card", overlaps_comm: bool) -> Launch:
        from distgemm.backends.cuda.driver import KernelCall, compiled

        _, m, n, k = product.extents
        operands, (tile, tiles, parts) = Operands.of(product, is_transposed=m < n), self._grid(product)
        refs = operands.a, operands.b, operands.dest, operands.c or operands.dest
        strides = (each for ref in refs for each in ref.view.strides[1:])
        words = bytearray(_ARGUMENTS.pack(0, max(m, n), min(m, n), k, parts, *strides))
        source, fill = source_of(product.a.type), operands.setter(words)
        kernel = compiled(source, card.device, f"tile_{tile.rows}_{tile.columns}")
        summing = KernelCall(kernel, words, tiles * parts, source, tile.shared_bytes)
        finishing = KernelCall(
            compiled(source, card.device), words, ceil_div(m * n, _WARPS), source._replace(shared_bytes=0)
        )

        def launch(frame: Frame) -> None:
            fill(frame)
            _set_parts(words, OPERANDS.size, frame.addresses[KERNEL_BUFFER])
            summing.launch(frame.streams[Queue.COMPUTE])
            finishing.launch(frame.streams[Queue.COMPUTE])

        return launch
