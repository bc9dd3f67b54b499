"""The entry of the kernel for batches of small matrices."""

from typing import TYPE_CHECKING

from distgemm.backends.cuda.entries.base import Entry
from distgemm.backends.protocols import Launch
from distgemm.backends.rules import Figure
from distgemm.backends.workload import Workload, either, overlapped
from distgemm.cluster.machine import Machine
from distgemm.ir.operations import Multiply
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.problem.precision import addend_type
from distgemm.problem.refs import EpilogTerms

if TYPE_CHECKING:
    from distgemm.backends.cuda.card import Card

FEWEST_MATRICES = 256  # below this cuBLAS takes little more than a launch, and compiling would not pay
_LONGEST_HALF_K = 32
_SHARED_BYTES = 64 << 10  # that a block may have
_SUMS = {type_: addend_type(type_) for type_ in (*el.BLAS_TYPES, el.FLOAT16, el.BFLOAT16)}

# Fitted on an H100.
_RATE_SHARE = 0.8  # of the library's rate for the type of the sums
_K_OVERHEAD = 12  # the terms that storing a sum is worth
_ODD_SLOWDOWN, _LONGEST_UNSLOWED = 1.3, 32  # long, odd lines are read from shared memory an element at a time
# For how long each step along k keeps a matrix in shared memory, by the size of its elements.
_STEP_SECONDS = {2: 130e-9, 4: 40e-9, 8: 32e-9, 16: 23e-9}
_SM_SHARED_BYTES = 228 << 10


class SmallEntry(Entry):
    """A block copies a group of whole matrices into shared memory, and multiplies them without tensor cores."""

    name = "small"
    example = el.FLOAT32, (50_000, 7, 9, 10)

    def suits(self, a: ElementType, b: ElementType, batch: Figure, m: Figure, n: Figure, k: Figure) -> Figure:
        is_many, sums = batch >= FEWEST_MATRICES, self.setup.precision.sums
        if is_many is False or a is not b or _SUMS.get(a) is not sums:
            return False
        if a.size == 2:  # the library's tensor cores are at their best on multiples of 8
            is_many = is_many & ((k <= _LONGEST_HALF_K) | (m % 8 + n % 8 + k % 8 > 0))
        return is_many & (_staged_bytes(m + 4, n + 4, k + 4, a) <= _SHARED_BYTES)  # with the most padding

    def applies(self, product: Multiply) -> bool:
        epilog, precision = product.epilog, self.setup.precision
        return (
            len(product.extents) == 4
            and product.dest.type in (product.a.type, precision.sums)
            and epilog == EpilogTerms(epilog.scaled, c=epilog.c)
            and (precision.sums.holds(precision.scale) or not (epilog.scaled or epilog.c))
            and all(ref.type is product.dest.type and not ref.conjugated for ref in product.results)
        )

    def seconds(self, work: Workload, machine: Machine) -> Figure:
        batch, m, n, k, sums = work.batch, work.m, work.n, work.k, self.setup.precision.sums
        moving = work.nbytes / machine.memory_bandwidth
        flops = batch * m * n * (k + _K_OVERHEAD) * sums.flops_per_term
        # Large matrices with few sums fill the shared memory, and leave too few threads to hide each step's latency.
        waves = batch * _staged_bytes(m, n, k, work.a) / (self.setup.card.sm_count * _SM_SHARED_BYTES)
        waiting = waves * k * _STEP_SECONDS[work.a.size]
        multiplying = flops / (_RATE_SHARE * machine.gemm_rates[sums.name]) + waiting
        is_slowed = (m > _LONGEST_UNSLOWED) & (n > _LONGEST_UNSLOWED) & (m % 2 + n % 2 + k % 2 == 3)
        return overlapped(moving, multiplying * either(is_slowed, _ODD_SLOWDOWN, 1))

    def keeps_batch(self, product: Multiply) -> bool:
        return True

    def bind(self, product: Multiply, card: "Card", overlaps_comm: bool) -> Launch:
        from distgemm.backends.cuda.kernels.launchers import bind_small

        return bind_small(product, card, self.setup.config.alignments, self.setup.config.is_planned)


def _staged_bytes(m: Figure, n: Figure, k: Figure, type_: ElementType) -> Figure:
    """The shared memory that one product takes."""
    return (m + n) * k * type_.size + m * n * _SUMS[type_].size
