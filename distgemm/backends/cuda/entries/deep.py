"""The entry of the kernel for small complex results with a long k."""

from math import prod
from typing import TYPE_CHECKING

from distgemm.backends.cuda.entries.base import Entry
from distgemm.backends.cuda.kernels.deep import LARGEST_SIDE, resident_blocks
from distgemm.backends.protocols import Launch
from distgemm.backends.rules import Figure
from distgemm.backends.workload import Workload, overlapped, smaller
from distgemm.cluster.machine import Machine
from distgemm.ir.operations import Multiply
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.problem.precision import FAST_MODES
from distgemm.problem.refs import PLAIN
from distgemm.quantities import ceil_div, round_up

if TYPE_CHECKING:
    from distgemm.backends.cuda.card import Card

SHORTEST_K = 512
LEAST_WORK = 2**28  # multiply-adds, below which compiling would not pay
SMALLEST_SIDE = 24
_TILE = 8
_K_OVERHEAD = 128  # the terms that a block's start and end are worth
_SMS_PER_BLOCK = 8  # with more of them for each block, the idle ones are priced

# Fitted on an H100.
_BANDWIDTH_SHARE = 0.78
_RATE_SHARES = {el.COMPLEX64: 0.53, el.COMPLEX128: 1}
_PART_SECONDS = 0.35e-6  # on an H200: the parts of k are added one after the other, and each waits for the L2 cache


class DeepEntry(Entry):
    """One block computes a whole result, or its sums over a part of k."""

    name = "deep"
    example = el.COMPLEX64, (132, 72, 71, 520)

    def suits(self, a: ElementType, b: ElementType, batch: Figure, m: Figure, n: Figure, k: Figure) -> Figure:
        precision = self.setup.precision
        if not (a.is_complex and a is b is precision.sums) or precision.compute in FAST_MODES:
            return False
        if not self.setup.card.is_hopper:  # it needs that float64 instruction, and that much shared memory
            return False
        fits = (m >= SMALLEST_SIDE) & (m <= LARGEST_SIDE) & (n >= SMALLEST_SIDE) & (n <= LARGEST_SIDE)
        return fits & (k >= SHORTEST_K) & (batch * m * n * k >= LEAST_WORK)

    def applies(self, product: Multiply) -> bool:
        dest = product.dest
        is_plain = product.epilog == PLAIN and not product.accumulate and not dest.conjugated
        return is_plain and dest.type is product.a.type and len(product.extents) <= 5

    def _is_spread(self, product: Multiply, parts: int) -> bool:
        """Whether the cost model holds with so many parts of k. Few blocks with a long k leave the card idle."""
        blocks, k = parts * prod(product.extents[:-3]), product.extents[-1]
        return _SMS_PER_BLOCK * blocks > self.setup.card.sm_count or k < _SMS_PER_BLOCK * parts * SHORTEST_K

    def seconds(self, work: Workload, machine: Machine) -> Figure:
        area = round_up(work.m, _TILE) * round_up(work.n, _TILE)
        flops = work.batch * area * work.k * work.a.flops_per_term
        multiplying = flops / (_RATE_SHARES[work.a] * machine.gemm_rates[work.a.name])
        # An estimate of `k_parts`, whose search cannot be run on arrays of candidates: two blocks for each SM.
        adding = smaller(2 * self.setup.card.sm_count // work.batch, work.k // SHORTEST_K) * _PART_SECONDS
        return overlapped(multiplying, work.nbytes / (_BANDWIDTH_SHARE * machine.memory_bandwidth)) + adding

    def slowdown(self, product: Multiply) -> float:
        return 1 if self._is_spread(product, 1) else self.setup.card.sm_count / prod(product.extents[:-3])

    def k_parts(self, product: Multiply, most: int) -> int:
        """The fewest parts that fill the last wave of blocks nearly as well as any."""
        *batch_axes, m, n, k = product.extents
        batch, wave = prod(batch_axes), self.setup.card.sm_count * resident_blocks(m, n, product.a.type)
        most = max(1, min(most, k // SHORTEST_K, 4 * wave // batch)) if len(batch_axes) == 1 else 1
        best = min(range(1, most + 1), key=lambda parts: ceil_div(batch * parts, wave) * (k / parts + _K_OVERHEAD))
        return best if self._is_spread(product, best) else 1

    def bind(self, product: Multiply, card: "Card", overlaps_comm: bool) -> Launch:
        from distgemm.backends.cuda.kernels.launchers import bind_deep

        return bind_deep(product, card, self.setup.config.is_planned)
