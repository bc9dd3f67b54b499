"""Which products NumPy and cuBLASLt take as they lie, and how to pack the others.

The rules are pure, so a dry run applies them too. An engine may refuse more, but never less.
"""

from collections.abc import Mapping
from math import gcd, prod
from typing import NamedTuple, Protocol

from distgemm.backends.blas import BlasCall, Matrix, as_matrix, blas_calls
from distgemm.cluster.capabilities import TensorCoreCapabilities
from distgemm.errors import UnsupportedError
from distgemm.ir.operations import BUFFER_ALIGNMENT, PLAIN, Multiply, Ref
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType, narrowest_holding
from distgemm.problem.options import ComputeType
from distgemm.problem.precision import FAST_MODES, Precision

Alignments = Mapping[str, int]  # of the callers' buffers, in bytes
VECTOR_BYTES = 16  # tensor-core kernels load this much at once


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
    staging_cap: int  # bytes beyond which larger packed tiles gain nothing

    def packing(self, a: ElementType, b: ElementType) -> Packing: ...

    def accepts(self, product: Multiply) -> bool: ...

    def kernel_name(self, product: Multiply) -> str:
        """Of the kernel that takes an accepted product."""

    def keeps_batch(self, product: Multiply) -> bool:
        """Whether the product is faster as many small matrices than with its batch folded into m or n."""
        return False

    def k_parts(self, product: Multiply) -> int:
        """Into how many parts k is best split, so that a small result still fills the device."""
        return 1


def alignment(ref: Ref, alignments: Alignments, *strides: int) -> int:
    """The power of two that divides the ref's address, and that address plus any of `strides`."""
    steps = (stride * ref.type.size for stride in strides)
    return gcd(alignments.get(ref.buffer, BUFFER_ALIGNMENT), ref.byte_offset, *steps)


def batch_strides(ref: Ref) -> list[int]:
    return [stride for extent, stride in zip(ref.view.shape[:-2], ref.view.strides) if extent > 1]


def _widest_needed(precision: Precision, a: ElementType, b: ElementType) -> ElementType:
    """The BLAS type that holds the operands and their sums. float64 holds integer sums exactly."""
    return el.FLOAT64 if precision.sums.is_integer else narrowest_holding(a, b, precision.sums, el.FLOAT32)


class NumpyRules(Rules):
    staging_cap = 192 << 20

    def __init__(self, precision: Precision) -> None:
        self._precision = precision
        self._rounding = precision.compute if precision.compute in FAST_MODES else None

    def packing(self, a: ElementType, b: ElementType) -> Packing:
        type_ = _widest_needed(self._precision, a, b)
        return Packing(type_, type_, type_, rounding=self._rounding)

    def kernel_name(self, product: Multiply) -> str:
        return "numpy"

    def accepts(self, product: Multiply) -> bool:
        a, b, dest = product.a, product.b, product.dest
        if self._rounding and not (a.is_packed and b.is_packed):
            return False
        return (
            product.epilog == PLAIN
            and not (product.accumulate or a.conjugated or b.conjugated)
            and a.type is b.type is dest.type is self.packing(a.type, b.type).sums
            and any(blas_calls(product))
        )


class CublasRules(Rules):
    staging_cap = 4 << 30

    def __init__(self, precision: Precision, card: TensorCoreCapabilities, alignments: Alignments) -> None:
        if precision.compute is ComputeType.COMPUTE_32F_FAST_TF32 and not card.tf32_supported:
            raise UnsupportedError("TF32 needs compute capability 8.0 or higher; use compute_type '32f'")
        self.precision = precision
        self.card, self.alignments = card, alignments

    def packing(self, a: ElementType, b: ElementType) -> Packing:
        precision, card, joint = self.precision, self.card, narrowest_holding(a, b)
        if precision.sums.is_integer and el.INT8.holds(joint) and card.int8_supported:
            return Packing(el.INT8, el.INT8, el.INT32, True, VECTOR_BYTES, True)
        if precision.sums in (el.FLOAT16, el.FLOAT32):
            # cuBLASLt has no kernel for e5m2 by e5m2.
            if {a, b} <= set(el.FP8) and el.E4M3 in (a, b) and card.fp8_supported:
                return Packing(a, b, el.FLOAT32, True, VECTOR_BYTES, True)
            halves = [el.FLOAT16, el.BFLOAT16] if card.bf16_supported else [el.FLOAT16]
            for half in sorted(halves, key=lambda half: half is not precision.d):
                if half.holds(a) and half.holds(b):
                    return Packing(half, half, precision.sums, False, 8, True)
        type_ = _widest_needed(precision, a, b)
        line = max(1, VECTOR_BYTES // type_.size)
        return Packing(type_, type_, type_, False, line, precision.compute in FAST_MODES)

    def accepts(self, product: Multiply) -> bool:
        return self.call(product) is not None

    def kernel_name(self, product: Multiply) -> str:
        return "cublaslt"

    def call(self, product: Multiply) -> BlasCall | None:
        packing = self.packing(product.a.type, product.b.type)
        narrow_results = (el.FLOAT16, el.BFLOAT16) if packing.a in el.FP8 else (packing.a,)
        if (
            (product.a.type, product.b.type) != (packing.a, packing.b)
            or product.dest.type not in (packing.sums, *(t for t in narrow_results if t.size == 2))
            or any(stride < 0 for ref in (product.a, product.b, *product.results) for stride in ref.view.strides)
        ):
            return None
        if _conjugates_a_vector_product_slowly(product):
            return None
        # Kernels for misaligned narrow outputs round before the bias and the activation, not after.
        is_fused_narrow = product.dest.type.size == 2 and bool(product.epilog.bias or product.epilog.activation)
        for call in blas_calls(product):
            if packing.k_fastest and (call.left.op, call.right.op) != ("T", "N"):
                continue
            aligned = min(map(self._alignment, (call.left, call.right, call.d)))
            strict = (
                packing.k_fastest or is_fused_narrow or (packing.pads_extents and _repays_realignment(product, aligned))
            )
            if (aligned >= VECTOR_BYTES or not strict) and self._fuses(product, call, packing, strict):
                return call
        return None

    def _alignment(self, matrix: Matrix) -> int:
        return alignment(matrix.ref, self.alignments, matrix.ld, matrix.rows, *batch_strides(matrix.ref))

    def _fuses(self, product: Multiply, call: BlasCall, packing: Packing, strict: bool) -> bool:
        epilog, dest = product.epilog, product.dest
        if epilog == PLAIN:
            return True
        if packing.sums.is_integer or epilog.gained or epilog.d_scale:
            return False
        if packing.sums is not self.precision.sums or not packing.sums.holds(self.precision.scale):
            return False
        if _has_a_separate_vector_c(product):
            return False
        if epilog.c:
            c = as_matrix(epilog.c, call.swapped, "N")
            if not c or c.ref.type is not dest.type or (strict and self._alignment(c) < VECTOR_BYTES):
                return False
        if (epilog.bias or epilog.activation) and dest.type.is_complex:
            return False
        # cuBLASLt's GELU is computed to about the accuracy of a half type.
        if epilog.activation == "gelu" and dest.type.size > 2:
            return False
        if (bias := epilog.bias) and not (call.swapped and bias.type is dest.type and self._is_vector(bias, -1)):
            return False
        scales = [ref for ref in (epilog.a_scale, epilog.b_scale) if ref]
        if scales and (packing.a not in el.FP8 or any(ref.type is not el.FLOAT32 for ref in scales)):
            return False
        if all(ref.view.distinct().size == 1 for ref in scales):
            return all(alignment(ref, self.alignments) >= VECTOR_BYTES for ref in scales)
        return len(scales) == 2 and prod(product.extents[:-3]) == 1 and all(map(self._is_vector, scales, (-2, -1)))

    def _is_vector(self, ref: Ref, axis: int) -> bool:
        """Whether the ref is one aligned, contiguous run along all of `axis`, repeated along the others."""
        (low, high), length = ref.view.span, ref.view.shape[axis]
        is_run = high - low == length and (length == 1 or ref.view.strides[axis] == 1)
        return is_run and not ref.conjugated and alignment(ref, self.alignments) >= VECTOR_BYTES


def _repays_realignment(product: Multiply, aligned: int) -> bool:
    """Whether padded copies and their launches cost less than the slow kernels for this alignment, on an H100."""
    m, n, k = product.extents[-3:]
    terms_per_element, terms = m * n * k / (m * k + k * n + m * n), prod(product.extents)
    if aligned <= 2:
        return terms_per_element >= 190 and terms >= 6e9
    return terms_per_element >= 800 and terms >= 3e10


def _conjugates_a_vector_product_slowly(product: Multiply) -> bool:
    """cuBLAS's fast kernels for many matrix-vector products conjugate only a matrix that is contiguous along k."""
    *batch, m, n, k = product.extents
    if not min(m, n) == 1 < min(max(m, n), k) // 4 or prod(batch) <= 8:
        return False
    matrix, vector, k_axis = (product.a, product.b, -1) if n == 1 else (product.b, product.a, -2)
    return vector.conjugated or (matrix.conjugated and matrix.view.strides[k_axis] != 1)


def _has_a_separate_vector_c(product: Multiply) -> bool:
    """Under racecheck, cuBLASLt 13.1 hits an illegal address in such a product. Adding a vector later costs little."""
    c = product.epilog.c
    return c is not None and c.buffer != product.dest.buffer and 1 in product.extents[-3:-1]
