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
from distgemm.backends.workload import Workload, overlapped
from distgemm.cluster.machine import Machine
from distgemm.ir.operations import Multiply, Queue
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.quantities import ceil_div, round_up

if TYPE_CHECKING:
    from distgemm.backends.cuda.card import Card

SHORTEST_K = 1 << 15
_THIN_SIDE, _LONGEST_SIDE = 64, 2048
_THREADS, _WARP = 256, 32
_FEWEST_TERMS = 1024  # in a part of k
_ARGUMENTS = struct.Struct(f"{OPERANDS.size}x 14q")
_set_parts = struct.Struct("q").pack_into

# Fitted on an H100.
_BANDWIDTH_SHARE, _RATE_SHARE = 1.0, 0.6


class WarpTile(NamedTuple):
    """In fragments."""

    rows: int
    columns: int
    depth: int  # that are loaded at once
    blocks: int  # that an SM holds


def warp_tiles(type_: ElementType) -> list[WarpTile]:
    """For both sides up to 8, up to 16, one side up to 8, and the rest."""
    depth = 8 if type_.size < 16 else 4
    if type_.is_complex:
        return [WarpTile(1, 1, depth, 4), WarpTile(2, 2, 4, 2), WarpTile(4, 1, 2, 2), WarpTile(4, 2, 1, 2)]
    return [WarpTile(1, 1, depth, 4), WarpTile(2, 2, 4, 3), WarpTile(4, 1, 4, 3), WarpTile(4, 4, 2, 2)]


@cache
def source_of(type_: ElementType) -> Source:
    tiles = enumerate(warp_tiles(type_))
    constants = {f"{field.upper()}_{number}": n for number, tile in tiles for field, n in tile._asdict().items()}
    text = fragments_text([KERNELS + "skinny.cu"], FragmentsEntry.types(type_), constants | {"THREADS": _THREADS})
    return Source(text, "skinny", _THREADS)


class _Grid(NamedTuple):
    number: int  # of the warp's tile
    tiles: int
    parts: int
    part_bytes: int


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
        flops = round_up(work.m, FRAGMENT) * round_up(work.n, FRAGMENT) * work.k * work.a.flops_per_term
        moving = work.nbytes / (_BANDWIDTH_SHARE * machine.memory_bandwidth)
        slices = 1 + 7 * ((work.m <= 4) & (work.n <= 4))
        return overlapped(moving, flops / slices / (_RATE_SHARE * machine.gemm_rates["float64"]))

    def _grid(self, product: Multiply) -> _Grid:
        """One wave of blocks, unless the tiles alone are more."""
        _, m, n, k = product.extents
        m, n, type_ = max(m, n), min(m, n), product.a.type
        number = 0 if m <= FRAGMENT else 1 if m <= 2 * FRAGMENT else 2 if n <= FRAGMENT else 3
        tile = warp_tiles(type_)[number]
        tiles = ceil_div(m, FRAGMENT * tile.rows) * ceil_div(n, FRAGMENT * tile.columns)
        parts = max(1, min(tile.blocks * self.setup.card.sm_count // tiles, k // _FEWEST_TERMS))
        return _Grid(number, tiles, parts, m * n * (16 if type_.is_complex else 8))

    def workspace_bytes(self, product: Multiply) -> int:
        grid = self._grid(product)
        return grid.parts * grid.part_bytes

    def bind(self, product: Multiply, card: "Card", overlaps_comm: bool) -> Launch:
        from distgemm.backends.cuda.driver import KernelCall, compiled

        _, m, n, k = product.extents
        operands, (number, tiles, parts, _) = Operands.of(product, is_transposed=m < n), self._grid(product)
        refs = operands.a, operands.b, operands.dest, operands.c or operands.dest
        strides, slices = (each for ref in refs for each in ref.view.strides[1:]), 8 >> (max(m, n) - 1).bit_length()
        words = bytearray(_ARGUMENTS.pack(0, max(m, n), min(m, n), k, parts, slices, *strides))
        source, fill = source_of(product.a.type), operands.setter(words)
        summing = KernelCall(compiled(source, card.device, f"tile_{number}"), words, tiles * parts, source)
        finishing = KernelCall(compiled(source, card.device), words, ceil_div(m * n * _WARP, _THREADS), source)

        def launch(frame: Frame) -> None:
            fill(frame)
            _set_parts(words, OPERANDS.size, frame.addresses[KERNEL_BUFFER])
            summing.launch(frame.streams[Queue.COMPUTE])
            finishing.launch(frame.streams[Queue.COMPUTE])

        return launch
