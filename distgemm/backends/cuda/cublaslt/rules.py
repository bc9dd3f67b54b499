"""Which products cuBLASLt takes as they lie, and how to pack the others. Nothing here needs a GPU."""

from functools import lru_cache
from math import prod

from distgemm.backends.blas import BlasCall, Matrix, as_matrix, blas_calls
from distgemm.backends.rules import VECTOR_BYTES, Alignments, Figure, Packing, alignment, batch_strides, widest_needed
from distgemm.cluster.capabilities import TensorCoreCapabilities, capabilities_of
from distgemm.cluster.cards import CardSpec
from distgemm.cluster.cublas_bugs import Bug, usable_capabilities
from distgemm.errors import UnsupportedError
from distgemm.ir.operations import Multiply
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType, narrowest_holding
from distgemm.problem.options import ComputeType
from distgemm.problem.precision import FAST_MODES, Precision
from distgemm.problem.refs import PLAIN, Ref

_LONG_VECTOR = 2048


@lru_cache(maxsize=256)
def cublas_rules(precision: Precision, card: CardSpec, bugs: tuple[Bug, ...], needs_int8: bool) -> "CublasRules":
    """The rules for a card whose library has these bugs. They depend on no shape, so plans share them."""
    return CublasRules(precision, usable_capabilities(capabilities_of(card), bugs, needs_int8))


class CublasRules:
    """The forms of product that cuBLASLt is given in one precision, on tensor cores with these capabilities."""

    def __init__(self, precision: Precision, card: TensorCoreCapabilities) -> None:
        if precision.compute is ComputeType.COMPUTE_32F_FAST_TF32 and not card.tf32_supported:
            raise UnsupportedError("TF32 needs compute capability 8.0 or higher; use compute_type '32f'")
        self.precision, self.card, self.rate_key = precision, card, precision.rate_key
        self._packings: dict[tuple[ElementType, ElementType], Packing] = {}

    def packing(self, a: ElementType, b: ElementType) -> Packing:
        if (packing := self._packings.get((a, b))) is None:
            packing = self._packings[a, b] = self._packing(a, b)
        return packing

    def _packing(self, a: ElementType, b: ElementType) -> Packing:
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
        type_ = widest_needed(precision, a, b)
        line = max(1, VECTOR_BYTES // type_.size)
        return Packing(type_, type_, type_, False, line, precision.compute in FAST_MODES)

    def call(self, product: Multiply, alignments: Alignments) -> BlasCall | None:
        """The way to pass the product as it lies, if there is one and it is not much slower than packing."""
        a, b, dest, epilog = product.a, product.b, product.dest, product.epilog
        packing, is_plain = self.packing(a.type, b.type), epilog is PLAIN or epilog == PLAIN
        if a.type is not packing.a or b.type is not packing.b or not _writes(packing, dest.type):
            return None
        if min(a.view.strides + b.view.strides + dest.view.strides) < 0:
            return None
        if (a.conjugated or b.conjugated) and _conjugates_a_vector_product_slowly(product):
            return None
        for call in blas_calls(product):
            if packing.k_fastest and (call.left.op, call.right.op) != ("T", "N"):
                continue
            strict = False
            if packing.pads_extents:
                aligned = min([_alignment(matrix, alignments) for matrix in (call.left, call.right, call.d)])
                strict = _needs_alignment(product, packing, aligned)
                if strict and aligned < VECTOR_BYTES:
                    continue
            if is_plain or self._fuses(product, call, packing, strict, alignments):
                return call
        return None

    def _fuses(self, product: Multiply, call: BlasCall, packing: Packing, strict: bool, alignments: Alignments) -> bool:
        """Whether the library can apply the epilog at no cost in accuracy. If `strict`, C must be aligned too."""
        epilog, dest = product.epilog, product.dest
        if any(stride < 0 for ref in epilog.refs.values() for stride in ref.view.strides):
            return False
        if packing.sums.is_integer or epilog.gained or epilog.d_scale:
            return False
        if packing.sums is not self.precision.sums or not packing.sums.holds(self.precision.scale):
            return False
        if _has_a_separate_vector_c(product):
            return False
        if epilog.c:
            c = as_matrix(epilog.c, call.swapped, "N")
            if not c or c.ref.type is not dest.type or (strict and _alignment(c, alignments) < VECTOR_BYTES):
                return False
        if (epilog.bias or epilog.activation) and dest.type.is_complex:
            return False
        if epilog.activation == "gelu" and not _may_fuse_gelu(product):
            return False
        if (bias := epilog.bias) and not (call.swapped and bias.type is dest.type and _is_vector(bias, -1, alignments)):
            return False
        scales = [ref for ref in (epilog.a_scale, epilog.b_scale) if ref]
        if scales and (packing.a not in el.FP8 or any(ref.type is not el.FLOAT32 for ref in scales)):
            return False
        if all(ref.view.distinct().size == 1 for ref in scales):
            return all(alignment(ref, alignments) >= VECTOR_BYTES for ref in scales)
        is_single = prod(product.extents[:-3]) == 1
        return len(scales) == 2 and is_single and all(map(_is_vector, scales, (-2, -1), [alignments] * 2))


def _writes(packing: Packing, dest: ElementType) -> bool:
    """Whether the kernels for these operands can write this type."""
    if dest is packing.sums:
        return True
    return dest in (el.FLOAT16, el.BFLOAT16) and (dest is packing.a or packing.a in el.FP8)


def _may_fuse_gelu(product: Multiply) -> bool:
    """Whether the result has a half type, as cuBLASLt's GELU has, and can be repaired: C must still be there."""
    c, dest = product.epilog.c, product.dest
    return (
        type(product) is Multiply
        and dest.type.size == 2
        and len(dest.view.shape) == 3
        and not (c and c.buffer == dest.buffer)
    )


def _alignment(matrix: Matrix, alignments: Alignments) -> int:
    return alignment(matrix.ref, alignments, matrix.ld, matrix.rows, *batch_strides(matrix.ref))


def _is_vector(ref: Ref, axis: int, alignments: Alignments) -> bool:
    """Whether the ref is one aligned, contiguous run along all of `axis`, repeated along the others."""
    (low, high), length = ref.view.span, ref.view.shape[axis]
    is_run = high - low == length and (length == 1 or ref.view.strides[axis] == 1)
    return is_run and not ref.conjugated and alignment(ref, alignments) >= VECTOR_BYTES


def _needs_alignment(product: Multiply, packing: Packing, aligned: int) -> bool:
    """Whether a product on tensor cores must have whole vectors. Its matrices have the alignment `aligned`."""
    # Kernels for misaligned narrow outputs round before the bias and the activation, not after.
    if packing.k_fastest or (product.dest.type.size == 2 and (product.epilog.bias or product.epilog.activation)):
        return True
    *batch, m, n, k = product.extents
    return bool(repays_realignment(prod(batch), m, n, k, aligned))


def repays_realignment(batch: Figure, m: Figure, n: Figure, k: Figure, aligned: int) -> Figure:
    """Whether padded copies and their launches cost less than the slow kernels for this alignment, on an H100."""
    terms_per_element, terms = (190, 6e9) if aligned <= 2 else (800, 3e10)
    return (m * n * k >= terms_per_element * (m * k + k * n + m * n)) & (batch * m * n * k >= terms)


def _conjugates_a_vector_product_slowly(product: Multiply) -> bool:
    """cuBLAS's fast matrix-vector kernels conjugate only a matrix that is contiguous along k.

    The others are slow on many products, and they do not split a long k, which takes thousands of times longer.
    """
    *batch, m, n, k = product.extents
    are_many = prod(batch) > 8 and min(max(m, n), k) >= 8
    if min(m, n) > 1 or not (are_many or (prod(batch) <= 8 and k >= _LONG_VECTOR)):
        return False
    matrix, vector, k_axis = (product.a, product.b, -1) if n == 1 else (product.b, product.a, -2)
    return vector.conjugated or (matrix.conjugated and matrix.view.strides[k_axis] != 1)


def _has_a_separate_vector_c(product: Multiply) -> bool:
    """Under racecheck, cuBLASLt 13.1 hits an illegal address in such a product. Adding a vector later costs little."""
    c = product.epilog.c
    return c is not None and c.buffer != product.dest.buffer and 1 in product.extents[-3:-1]
