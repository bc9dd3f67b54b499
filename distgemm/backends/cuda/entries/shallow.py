"""The kernel for contractions with a short k, whose result's axes interleave those of A and of B."""

from array import array
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from distgemm.backends.cuda.entries.base import Entry
from distgemm.backends.cuda.jit.sources import KERNELS, Source, specialised
from distgemm.backends.cuda.kernels.operands import OPERANDS, Operands
from distgemm.backends.protocols import Frame, Launch
from distgemm.backends.rules import Figure
from distgemm.backends.workload import Workload, overlapped
from distgemm.cluster.machine import Machine
from distgemm.ir.operations import Multiply, Queue
from distgemm.layout.view import View, merge_axes
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.problem.refs import EpilogTerms, Ref
from distgemm.quantities import ceil_div

if TYPE_CHECKING:
    from distgemm.backends.cuda.card import Card

_LONGEST_K = 32  # a warp loads a line of a factor at once
_FEWEST_ELEMENTS = 1 << 18  # of the result; below this compiling would not pay
_AXES = 6  # of the rows, and of the columns
_MOST_TILES = 8  # that a block goes down
_BLOCKS_PER_SM = 4  # as the kernel's launch bounds say
_BANDWIDTH_SHARE, _RATE_SHARE = 0.75, 0.35  # about those on an H100


class Tile(NamedTuple):
    """How a block's threads divide its part of the result."""

    threads: int
    across: int  # threads along a row
    thread_rows: int
    thread_columns: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.threads // self.across * self.thread_rows, self.across * self.thread_columns


class _Side(NamedTuple):
    """The result's rows or columns: the axes that one factor has, from the result's slowest to its fastest."""

    factor: Ref
    k_stride: int
    in_result: View
    in_factor: View

    @property
    def words(self) -> list[int]:
        """The kernel's `Side`."""
        lists = (self.in_result.shape, 1), (self.in_factor.strides, 0), (self.in_result.strides, 0)
        padded = [word for values, rest in lists for word in (*values[::-1], *[rest] * (_AXES - len(values)))]
        return [self.in_result.size, self.k_stride, *padded]


class Design(NamedTuple):
    """A launch, with its addresses and scalars left open."""

    source: Source
    words: "array[int]"  # the kernel's `Arguments`
    blocks: int
    operands: Operands


def tile_of(type_: ElementType) -> Tile:
    return Tile(128, 16, 4 if type_.is_complex else 8, 2 if type_.size > 8 else 4)


@cache
def source_of(type_: ElementType, tile: Tile, conjugates: tuple[bool, bool], is_scaled: bool, has_c: bool) -> Source:
    """`conjugates` is for the factor of the rows, then that of the columns."""
    constants = {"AXES": _AXES, "THREADS": tile.threads, "ACROSS": tile.across, "SCALED": is_scaled, "HAS_C": has_c}
    constants |= {"TM": tile.thread_rows, "TN": tile.thread_columns}
    constants |= {"CONJUGATES_ROWS": conjugates[0], "CONJUGATES_COLUMNS": conjugates[1]}
    files = [KERNELS + name for name in ("products.cuh", "operands.cuh", "shallow.cu")]
    text = specialised(files, dict.fromkeys(("Element", "TypeA", "TypeB", "Dest", "Finish"), type_), constants)
    rows, columns = tile.shape
    offsets, factors = 16 * (3 * rows + columns), _LONGEST_K * ((2 * rows + columns) * type_.size + 3 * 16)
    return Source(text, "shallow", tile.threads, offsets + factors)


def _sides(product: Multiply) -> list[_Side] | None:
    """The rows, then the columns, which have the result's fastest axis. None if both factors have a batch axis."""
    a, b, d = product.a.view, product.b.view, product.dest.view
    *batch, m, n = range(len(d.shape))
    if any(a.strides[axis] and b.strides[axis] for axis in batch):
        return None
    sides = []
    for ref, k, axes in (
        (product.a, n, [*(axis for axis in batch if a.strides[axis]), m]),
        (product.b, m, [*(axis for axis in batch if not a.strides[axis]), n]),
    ):
        sides.append(_Side(ref, ref.view.strides[k], *merge_axes([d.permute(axes), ref.view.permute(axes)])))
    return sorted(sides, key=lambda side: -side.in_result.strides[-1])


def design(product: Multiply, sm_count: int) -> Design:
    """For a product to which the kernel applies."""
    sides, tile = _sides(product), tile_of(product.dest.type)
    assert sides is not None
    operands = Operands.of(product, is_transposed=False)._replace(a=sides[0].factor, b=sides[1].factor)
    conjugates = operands.a.conjugated, operands.b.conjugated
    source = source_of(product.dest.type, tile, conjugates, operands.is_scaled, operands.c is not None)
    down, across = (ceil_div(side.in_result.size, length) for side, length in zip(sides, tile.shape))

    def duration(tiles: int) -> float:
        """In the time of one tile. A block's start is worth half of one."""
        return ceil_div(ceil_div(down, tiles) * across, _BLOCKS_PER_SM * sm_count) * (tiles + 0.5)

    tiles = min(range(1, _MOST_TILES + 1), key=duration)
    words = array("q", bytes(OPERANDS.size))
    words.extend([product.extents[-1], tiles, *sides[0].words, *sides[1].words])
    return Design(source, words, ceil_div(down, tiles) * across, operands)


class ShallowEntry(Entry):
    """cuBLASLt takes one batch axis in a launch, and the result's matrices are then only a few rows or columns."""

    name = "shallow"
    needs_strides = True

    def suits(self, a: ElementType, b: ElementType, batch: Figure, m: Figure, n: Figure, k: Figure) -> Figure:
        is_shallow = k <= _LONGEST_K and batch > 3 and batch * m * n >= _FEWEST_ELEMENTS
        return is_shallow and a is b is self.setup.precision.sums and a in el.BLAS_TYPES

    def applies(self, product: Multiply) -> bool:
        dest, epilog, precision = product.dest, product.epilog, self.setup.precision
        if len(dest.view.shape) < 4 or min(dest.view.strides) < 0 or not (sides := _sides(product)):
            return False
        return (
            all(len(side.in_result.shape) <= _AXES for side in sides)
            and all(1 in (side.k_stride, side.in_factor.strides[-1]) for side in sides)
            and all(side.in_result.size >= length for side, length in zip(sides, tile_of(precision.sums).shape))
            and sides[1].in_result.strides[-1] == 1
            and epilog == EpilogTerms(epilog.scaled, c=epilog.c)
            and (precision.sums.holds(precision.scale) or not (epilog.scaled or epilog.c))
            and all(ref.type is precision.sums and not ref.conjugated for ref in product.results)
            and (epilog.c is None or epilog.c.view.strides == dest.view.strides)
        )

    def seconds(self, work: Workload, machine: Machine) -> Figure:
        sums = self.setup.precision.sums
        flops = work.batch * work.m * work.n * work.k * sums.flops_per_term
        moving = work.nbytes / (_BANDWIDTH_SHARE * machine.memory_bandwidth)
        return overlapped(moving, flops / (_RATE_SHARE * machine.gemm_rates[sums.name]))

    def keeps_batch(self, product: Multiply) -> bool:
        return True

    def bind(self, product: Multiply, card: "Card", overlaps_comm: bool) -> Launch:
        from distgemm.backends.cuda.driver import KernelCall, compiled

        source, words, blocks, operands = design(product, self.setup.card.sm_count)
        call, fill = KernelCall(compiled(source, card.device), words, blocks, source), operands.setter(words)

        def launch(frame: Frame) -> None:
            fill(frame)
            call.launch(frame.streams[Queue.COMPUTE])

        return launch
