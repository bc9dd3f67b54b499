"""What the compiler asks about a device's kernels, and NumPy's answers. Nothing here needs a GPU."""

from collections.abc import Mapping
from math import gcd
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from distgemm.backends.blas import blas_calls
from distgemm.cluster.machine import CPU_CORES, Machine
from distgemm.ir.operations import BUFFER_ALIGNMENT, Multiply
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType, narrowest_holding
from distgemm.problem.options import ComputeType
from distgemm.problem.precision import FAST_MODES, Precision
from distgemm.problem.refs import PLAIN, Ref

if TYPE_CHECKING:
    from distgemm.backends.workload import Workload

Figure = Any  # a number or a truth value, or an array with one for each candidate
Alignments = Mapping[str, int]  # of the callers' buffers, in bytes
VECTOR_BYTES = 16  # tensor-core kernels load this much at once
_PACKING_PASSES = 6  # over a product's bytes, which NumPy's permuting copies of them are worth


class Packing(NamedTuple):
    """A form in which a device takes any plain product."""

    a: ElementType
    b: ElementType
    sums: ElementType
    k_fastest: bool = False
    line: int = 1  # elements to whose multiple packed rows are padded
    pads_extents: bool = False  # whether the padding must be multiplied too, as zeros
    rounding: ComputeType | None = None


class Rules(Protocol):
    """Which products a device's kernels take as they lie, what they cost, and how to pack the others."""

    staging_cap: int  # bytes beyond which larger packed tiles gain nothing
    nominal: Machine  # whose rates compare the ways to run one product, so that no machine file changes a result
    has_wgmma: bool = False  # whether the kernel for runs of rows may take the place of the library's
    has_block_scaling: bool = False  # whether a kernel may take a `MultiplyScaled`

    def leave_spare(self, nbytes: int) -> None:
        """Tells what the program leaves of the memory limit, which a kernel may borrow while it runs."""
        return None

    def borrowed_bytes(self, product: Multiply) -> int:
        """What the kernel of a product that can run borrows."""
        return 0

    def packing(self, a: ElementType, b: ElementType) -> Packing:
        """The form into which operands of these types are packed."""

    def can_run(self, product: Multiply) -> bool:
        """Whether a kernel takes the product as it lies, however slowly."""

    def accepts(self, product: Multiply) -> bool:
        """Whether it can run, and packing it first would not be faster."""
        return self.can_run(product)

    def kernel_name(self, product: Multiply) -> str:
        """The name of the kernel that takes a product that can run."""

    def seconds(self, work: "Workload", machine: Machine) -> Figure:
        """The modelled time of the cheapest kernel that suits the workload."""

    def product_seconds(self, product: Multiply) -> float:
        """The nominal time of a product as it lies, with its launches and any packing that it needs."""

    def keeps_batch(self, product: Multiply) -> bool:
        """Whether the product is faster as many small matrices than with its batch folded into m or n."""
        return False

    def k_parts(self, product: Multiply) -> int:
        """Into how many parts k is best split, so that a small result still fills the device."""
        return 1

    def halves_itself(self, gram: Multiply) -> bool:
        """Whether the kernel sees a Gram product for what it is. Some do so only in a `MultiplyGram`."""
        return False


def alignment(ref: Ref, alignments: Alignments, *strides: int) -> int:
    """The power of two that divides the ref's address, and that address plus any of `strides`."""
    return gcd(alignments.get(ref.buffer, BUFFER_ALIGNMENT), gcd(ref.view.offset, *strides) * ref.type.size)


def batch_strides(ref: Ref) -> list[int]:
    batch = ref.view.shape[:-2]
    return [] if batch == (1,) else [stride for extent, stride in zip(batch, ref.view.strides) if extent > 1]


def widest_needed(precision: Precision, a: ElementType, b: ElementType) -> ElementType:
    """The BLAS type that holds the operands and their sums. float64 holds integer sums exactly."""
    return el.FLOAT64 if precision.sums.is_integer else narrowest_holding(a, b, precision.sums, el.FLOAT32)


class NumpyRules(Rules):
    """The CPU's one kernel: `numpy.matmul`, on plain products of one BLAS type."""

    staging_cap = 192 << 20
    nominal = CPU_CORES
    half_rate_extent = 12  # the rows, columns or terms at which it runs at half its rate

    def __init__(self, precision: Precision) -> None:
        self._precision = precision
        self._rounding = precision.compute if precision.compute in FAST_MODES else None

    def packing(self, a: ElementType, b: ElementType) -> Packing:
        type_ = widest_needed(self._precision, a, b)
        return Packing(type_, type_, type_, rounding=self._rounding)

    def kernel_name(self, product: Multiply) -> str:
        return "numpy"

    def can_run(self, product: Multiply) -> bool:
        a, b, dest = product.a, product.b, product.dest
        if self._rounding and not (a.is_packed and b.is_packed):
            return False
        return (
            product.epilog == PLAIN
            and not (product.accumulate or a.conjugated or b.conjugated)
            and a.type is b.type is dest.type is self.packing(a.type, b.type).sums
            and any(blas_calls(product))
        )

    def halves_itself(self, gram: Multiply) -> bool:
        """NumPy calls SYRK for an array and its transpose."""
        return not (gram.a.conjugated or gram.b.conjugated) and gram.a.type is self.packing(gram.a.type, gram.b.type).a

    def product_seconds(self, product: Multiply) -> float:
        from distgemm.backends.workload import workload

        work = workload(product.extents, product.a, product.b, product.dest, {})
        packing = 0 if any(blas_calls(product)) else _PACKING_PASSES * work.nbytes / self.nominal.memory_bandwidth
        return float(self.seconds(work, self.nominal) + packing + self.nominal.operation_latency)

    def seconds(self, work: "Workload", machine: Machine) -> Figure:
        slack, precision = self.half_rate_extent, self._precision
        flops = work.batch * (work.m + slack) * (work.n + slack) * (work.k + slack) * precision.sums.flops_per_term
        return np.maximum(flops / machine.gemm_rates[precision.rate_key], work.nbytes / machine.memory_bandwidth)
