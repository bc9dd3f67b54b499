"""A product as cuBLASLt sees it. Nothing here needs a GPU."""

from typing import NamedTuple

from distgemm.backends.blas import BlasCall, Matrix, as_matrix
from distgemm.backends.cuda.cublaslt.rules import CublasRules
from distgemm.backends.protocols import KernelConfig
from distgemm.backends.rules import Alignments, alignment, batch_strides
from distgemm.cluster.cards import CardSpec
from distgemm.ir.operations import Multiply, MultiplyScaled
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.problem.options import ComputeType
from distgemm.problem.refs import Ref

# Values of cublasComputeType_t.
_COMPUTE_TYPES = {
    el.FLOAT16: 64,
    el.FLOAT32: 68,
    el.COMPLEX64: 68,
    el.FLOAT64: 70,
    el.COMPLEX128: 70,
    el.INT32: 72,
}
_FAST_COMPUTE_TYPES = {
    ComputeType.COMPUTE_32F_FAST_16F: 74,
    ComputeType.COMPUTE_32F_FAST_16BF: 75,
    ComputeType.COMPUTE_32F_FAST_TF32: 77,
}


class MatrixLayout(NamedTuple):
    """A column-major matrix, or a vector with one column."""

    type: ElementType
    rows: int
    columns: int
    ld: int
    batch_stride: int
    alignment: int


class Signature(NamedTuple):
    """Everything that cuBLASLt's choice of kernel depends on."""

    operands: tuple[MatrixLayout | None, ...]  # left, right, c, d, bias, left scale, right scale
    ops: str  # of left and right; then for block scales, V where a block is one line and B where it is square
    batch: int
    sums: ElementType
    compute: int
    activation: str | None
    fast_accum: bool
    workspace: int
    sm_target: int  # 0 for all

    def tuning_key(self, card: CardSpec, library_version: int) -> str:
        """The key in version 1 of the tuning cache. It spells out the fields of both classes, so they stay."""
        problem = repr(self).replace(f"{MatrixLayout.__name__}(", "Operand(")
        return f"{card.name}, {card.sm_count} SMs, cuBLASLt {library_version}: {problem}"


def operand_refs(product: Multiply, call: BlasCall) -> list[Ref | None]:
    """The product's refs, in the order of a signature's operands."""
    epilog = product.epilog
    scales = (
        [each.ref for each in product.scales] if type(product) is MultiplyScaled else [epilog.a_scale, epilog.b_scale]
    )
    return [call.left.ref, call.right.ref, epilog.c, product.dest, epilog.bias, *scales[:: -1 if call.swapped else 1]]


def signature(
    product: Multiply, call: BlasCall, rules: CublasRules, axis: int, batch: int, config: KernelConfig, sm_target: int
) -> Signature:
    """The signature of a call that takes `batch` matrices along the batch axis `axis`."""
    epilog, alignments = product.epilog, config.alignments
    left, right, d = [_layout(matrix, axis, batch, alignments) for matrix in call[:3]]
    c = epilog.c and as_matrix(epilog.c, call.swapped, "N")
    vectors = [ref and _layout(_as_column(ref), axis, batch, alignments) for ref in operand_refs(product, call)[4:]]
    operands = left, right, c and _layout(c, axis, batch, alignments), d, *vectors
    type_ = product.a.type
    sums = rules.packing(type_, product.b.type).sums
    compute = _COMPUTE_TYPES[sums]
    if type_ in (el.FLOAT32, el.COMPLEX64):
        compute = _FAST_COMPUTE_TYPES.get(rules.precision.compute, compute)
    fast_accum = config.options.fast_accum and type_ in el.FP8
    ops, activation = call.left.op + call.right.op, product.epilog.activation
    if type(product) is MultiplyScaled:
        ops += "".join("V" if each.side == 1 else "B" for each in product.scales[:: -1 if call.swapped else 1])
    return Signature(operands, ops, batch, sums, compute, activation, fast_accum, config.workspace, sm_target)


def _as_column(ref: Ref) -> Matrix:
    length = ref.view.distinct().size
    return Matrix(ref, "N", length, 1, length)


def _layout(matrix: Matrix, axis: int, batch: int, alignments: Alignments) -> MatrixLayout:
    ref, _, rows, columns, ld = matrix
    aligned = alignment(ref, alignments, *batch_strides(ref))
    return MatrixLayout(ref.type, rows, columns, ld, ref.view.strides[axis] if batch > 1 else 0, aligned)
