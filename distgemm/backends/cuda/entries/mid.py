"""The kernel for batches of mid-size matrices, whose tiles follow their extents in steps of 8."""

import struct
from functools import cache, reduce
from typing import TYPE_CHECKING, NamedTuple

from distgemm.backends.cuda.entries.fragments import FragmentsEntry
from distgemm.backends.cuda.jit.sources import KERNELS, Source
from distgemm.backends.cuda.kernels.operands import LARGEST_SPAN, OPERANDS, Operands, fragments_text
from distgemm.backends.cuda.kernels.tiles import FRAGMENT, TileShape, cut, tile_shapes
from distgemm.backends.protocols import Frame, Launch
from distgemm.backends.rules import Figure
from distgemm.backends.workload import Workload, overlapped, smaller
from distgemm.cluster.machine import Machine
from distgemm.ir.operations import Multiply, Queue
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.quantities import round_up

if TYPE_CHECKING:
    from distgemm.backends.cuda.card import Card

FEWEST_MATRICES = 256  # below this a block for each tile leaves the card idle
SHORTEST_SIDE, _LONGEST_SIDE = 17, 192
_MOST_MATRICES = 2**26  # a launch has fewer than 2^31 blocks
_ARGUMENTS = struct.Struct(f"{OPERANDS.size}x q2i q2i 2i q2i q2i 4i 4q 4i")


class _Fit(NamedTuple):
    """The cost model for one type, on an H100."""

    bandwidth_share: float
    rate_shares: tuple[float, ...]  # of the float64 rate, for each shape of tile
    k_overhead: float  # the terms that a tile's start and end are worth
    idle_share: float  # what the unused part of a tile costs, beside the used one


_FITS = {
    el.FLOAT32: _Fit(1, (0.83, 0.7, 0.87), 26, 0.9),
    el.FLOAT64: _Fit(0.98, (0.72, 0.46, 0.66), 27, 0.75),
    el.COMPLEX64: _Fit(0.87, (0.95, 0.88), 14, 0.66),
    el.COMPLEX128: _Fit(0.96, (0.95, 0.88), 18, 0.79),
}
_MARGIN = 1.05  # so that where the models are unsure, cuBLASLt runs


@cache
def sources_of(type_: ElementType) -> dict[TileShape, Source]:
    """The entry points of one text."""
    types, names = FragmentsEntry.types(type_), {shape: f"mid_{i}" for i, shape in enumerate(tile_shapes(type_))}
    text = fragments_text([KERNELS + "tiles.cuh", KERNELS + "mid.cu"], types, {})
    text += "".join(f"ENTRY({name}, {shape.text})\n" for shape, name in names.items())
    return {shape: Source(text, name, shape.threads, shape.shared_bytes(types)) for shape, name in names.items()}


class MidEntry(FragmentsEntry):
    """cuBLASLt's tiles come in steps of 32, so it wastes most on extents just past one."""

    name = "mid"
    example = el.FLOAT64, (1000, 65, 67, 66)

    def suits(self, a: ElementType, b: ElementType, batch: Figure, m: Figure, n: Figure, k: Figure) -> Figure:
        is_many = batch >= FEWEST_MATRICES
        if is_many is False or not self.takes_types(a, b):
            return False
        fits = (m >= SHORTEST_SIDE) & (m <= _LONGEST_SIDE) & (n >= SHORTEST_SIDE) & (n <= _LONGEST_SIDE)
        return is_many & fits & (batch <= _MOST_MATRICES)

    def applies(self, product: Multiply) -> bool:
        views = (ref.view for ref in (product.a, product.b, *product.results))
        spans = (sum(n * abs(stride) for n, stride in zip(view.shape[1:], view.strides[1:])) for view in views)
        return super().applies(product) and max(spans) <= LARGEST_SPAN

    def seconds(self, work: Workload, machine: Machine) -> Figure:
        fit, areas = _FITS[work.a], self._areas(work.a, work.batch, work.m, work.n)
        flops = reduce(smaller, areas) * (work.k + fit.k_overhead) * work.a.flops_per_term
        moving = work.nbytes / (fit.bandwidth_share * machine.memory_bandwidth)
        return _MARGIN * overlapped(moving, flops / machine.gemm_rates["float64"])

    def _areas(self, type_: ElementType, batch: Figure, m: Figure, n: Figure) -> list[Figure]:
        """For each shape of tile, the sums that its time is worth at the full rate. The last wave is half idle."""
        fit, used, areas = _FITS[type_], round_up(m, FRAGMENT) * round_up(n, FRAGMENT), []
        for shape, share in zip(tile_shapes(type_), fit.rate_shares):
            (rows, columns), wave = shape.extents, shape.blocks_per_sm * self.setup.card.sm_count
            area = used + fit.idle_share * (round_up(m, rows) * round_up(n, columns) - used)
            areas.append((batch * area + wave / 2 * rows * columns) / share)
        return areas

    def keeps_batch(self, product: Multiply) -> bool:
        return True

    def bind(self, product: Multiply, card: "Card", overlaps_comm: bool) -> Launch:
        from distgemm.backends.cuda.driver import KernelCall, compiled

        _, row_stride, column_stride = product.dest.view.strides
        operands = Operands.of(product, is_transposed=abs(row_stride) < abs(column_stride))
        a, b, d, c = (ref.view.strides for ref in (operands.a, operands.b, operands.dest, operands.c or operands.dest))
        (batch, m, n), sources = operands.dest.view.shape, sources_of(product.a.type)
        _, shape = min(zip(self._areas(product.a.type, batch, m, n), sources))
        source = sources[shape]
        (down, rows), (across, columns) = map(cut, (m, n), shape.extents)
        whole = 0, *a[1:], 0, *b[1:], product.extents[-1], -1, 0, *d[1:], 0, *c[1:], 0, 0, m, n
        words = bytearray(_ARGUMENTS.pack(*whole, a[0], b[0], d[0], c[0], down, across, rows, columns))
        call, fill = (
            KernelCall(compiled(source, card.device), words, batch * down * across, source),
            operands.setter(words),
        )

        def launch(frame: Frame) -> None:
            fill(frame)
            call.launch(frame.streams[Queue.COMPUTE])

        return launch
