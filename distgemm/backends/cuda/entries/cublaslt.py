"""The entry of cuBLASLt."""

from math import prod
from typing import TYPE_CHECKING, NamedTuple

from distgemm.backends.cuda.cublaslt.rules import cublas_rules, repays_realignment
from distgemm.backends.cuda.entries.base import Entry, Setup
from distgemm.backends.protocols import Launch
from distgemm.backends.rules import VECTOR_BYTES, Figure, batch_strides
from distgemm.backends.workload import Workload, either, overlapped
from distgemm.cluster.machine import Machine
from distgemm.ir.operations import Multiply
from distgemm.problem.elements import ElementType
from distgemm.quantities import ceil_div, round_up

if TYPE_CHECKING:
    from distgemm.backends.cuda.card import Card
    from distgemm.backends.cuda.cublaslt.library import LibraryProduct

_LARGE_TILE = 128


class _Family(NamedTuple):
    """The cost model of the library's kernels for one kind of operand."""

    tile: int  # the side of the smallest tile
    edge_overhead: float  # the rows or columns that loading a tile's operands is worth
    k_overhead: float  # the terms that a tile's start and end are worth
    bandwidth_share: float
    rate_share: float = 1


# Fitted on an H100. The keys are those of a machine's GEMM rates.
_FAMILIES = {
    "float32": _Family(32, 4, 35, 0.8),
    "float64": _Family(32, 4, 66, 0.95),
    "complex64": _Family(32, 4.5, 15, 0.87),
    "complex128": _Family(16, 1.4, 45, 0.88),
}
_NARROW = _Family(32, 52, 100, 1)  # the others, which run on tensor cores at many times those rates
_MISALIGNED = _Family(32, 6, 71, 0.65, 0.145)  # half types that cannot be loaded in whole vectors
_MISALIGNED_FLOAT64 = _FAMILIES["float64"]._replace(k_overhead=110)
_STEP_SECONDS = 17e-9  # of one block along k. The library splits k only where there is no batch.
# A matrix-vector product takes an SM for this long, and for this much more with each element of its result.
_VECTOR_SECONDS, _VECTOR_ELEMENT_SECONDS = 125e-9, 3e-9


class CublasEntry(Entry):
    """In a live engine the library itself may refuse a product that its rules allow, or ask for a split of k."""

    name = "cublaslt"

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        bugs = setup.library.handle.bugs if setup.library else ()
        self.rules = cublas_rules(setup.precision, setup.card, bugs, bool(setup.config.residues))
        self._last: tuple[Multiply | None, LibraryProduct | None] = None, None

    def suits(self, a: ElementType, b: ElementType, batch: Figure, m: Figure, n: Figure, k: Figure) -> Figure:
        return True

    def applies(self, product: Multiply) -> bool:
        if self.setup.library is None:
            return self.rules.call(product, self.setup.config.alignments) is not None
        described = self._described(product)
        return described is not None and described.has_kernels

    def _described(self, product: Multiply) -> "LibraryProduct | None":
        """The product as the library has it. None without a library, or if the rules refuse it."""
        if (library := self.setup.library) and product is not self._last[0]:
            call = self.rules.call(product, self.setup.config.alignments)
            self._last = product, call and library.describe(product, call, self.rules)
        return self._last[1]

    def seconds(self, work: Workload, machine: Machine) -> Figure:
        work, key = work.folded(), self.rules.rate_key
        if key == "float64" and work.alignment < VECTOR_BYTES:
            return self._seconds(work, machine, _MISALIGNED_FLOAT64)
        usual = self._seconds(work, machine, _FAMILIES.get(key, _NARROW))
        if key != "float16" or work.alignment == VECTOR_BYTES:
            return usual
        realigned = usual + 2 * work.nbytes / machine.memory_bandwidth
        is_realigned = repays_realignment(work.batch, work.m, work.n, work.k, work.alignment)
        return either(is_realigned, realigned, self._seconds(work, machine, _MISALIGNED))

    def _seconds(self, work: Workload, machine: Machine, family: _Family) -> Figure:
        batch, m, n, k = work.batch, work.m, work.n, work.k
        rows, columns = (round_up(side, family.tile) + family.edge_overhead for side in (m, n))
        flops = batch * rows * columns * (k + family.k_overhead) * self.setup.precision.sums.flops_per_term
        in_tiles = flops / (family.rate_share * machine.gemm_rates[self.rules.rate_key])
        in_vectors = batch * (_VECTOR_SECONDS + m * n * _VECTOR_ELEMENT_SECONDS) / self.setup.card.sm_count
        multiplying = either((m == 1) | (n == 1), in_vectors, in_tiles)
        moving = work.nbytes / (family.bandwidth_share * machine.memory_bandwidth)
        return overlapped(multiplying, moving, (batch > 1) * k * _STEP_SECONDS)

    def keeps_batch(self, product: Multiply) -> bool:
        """Folding gains by filling tiles, and matrices that fill theirs already can only lose by it."""
        *batch, m, n, _ = product.extents
        sides = [side for side, shared in ((m, product.b), (n, product.a)) if 0 in batch_strides(shared)]
        is_full = all(round_up(side, _LARGE_TILE) <= 1.15 * side for side in sides)
        return len(batch) == 1 and bool(sides) and is_full and self.applies(product)

    def k_parts(self, product: Multiply, most: int) -> int:
        """Where the library would split k with an algorithm that is not trusted, distgemm splits it instead."""
        *batch, m, n = product.dest.view.shape
        is_starved = 2 * ceil_div(m, _LARGE_TILE) * ceil_div(n, _LARGE_TILE) <= self.setup.card.sm_count
        described = self._described(product) if is_starved and prod(batch) == 1 else None
        return min(described.avoided_split, most) if described else 1

    def workspace_bytes(self, product: Multiply) -> int:
        return self.setup.library.workspace_bytes if self.setup.library else 0

    def bind(self, product: Multiply, card: "Card", overlaps_comm: bool) -> Launch:
        described = self._described(product)
        assert described is not None
        return described.bind(card.device, overlaps_comm)
