"""The entry of the kernel for batches of small matrices."""

from distgemm.backends.cuda.card import Card
from distgemm.backends.protocols import Launch
from distgemm.backends.rules import Alignments
from distgemm.ir.operations import EpilogTerms, Multiply
from distgemm.problem import elements as el
from distgemm.problem.precision import Precision, addend_type

FEWEST_MATRICES = 256  # below this cuBLAS takes little more than a launch, and compiling would not pay
_LARGEST_EXTENT = 32
_MOST_TERMS_PER_ELEMENT = 12  # beyond this the kernel is bound by arithmetic, at which cuBLAS is better
_MOST_SHARED_BYTES = 60 << 10
_HALVES = (el.FLOAT16, el.BFLOAT16)


def can_run(product: Multiply, precision: Precision) -> bool:
    type_, epilog, (m, n, k) = product.a.type, product.epilog, product.extents[-3:]
    if type_ not in (*el.BLAS_TYPES, *_HALVES) or product.b.type is not type_ or len(product.extents) != 4:
        return False
    math = addend_type(type_)
    return (
        math is precision.sums
        and product.dest.type in (type_, math)
        and epilog == EpilogTerms(epilog.scaled, c=epilog.c)
        and (math.holds(precision.scale) or not (epilog.scaled or epilog.c))
        and all(ref.type is product.dest.type and not ref.conjugated for ref in product.results)
        and ((m + 4) * (k + 4) + (k + 4) * (n + 4)) * type_.size + (m + 4) * (n + 4) * math.size
        <= _MOST_SHARED_BYTES + 4096
    )


def is_fastest(product: Multiply) -> bool:
    """cuBLAS gives each matrix a block with a tile of at least 32 x 32, however little of it the matrix fills."""
    batch, m, n, k = product.extents
    if batch < FEWEST_MATRICES:
        return False
    if max(m, n, k) <= _LARGEST_EXTENT:
        return True
    # Each block would load a shared operand anew, where a folded product loads it once.
    shared = sum(size for size, ref in ((m * k, product.a), (k * n, product.b)) if not ref.view.strides[0])
    elements = m * k + k * n + m * n
    if 2 * shared > elements or m * n * k > _MOST_TERMS_PER_ELEMENT * elements:
        return False
    if product.a.type in _HALVES:  # here cuBLAS has tensor cores, at their best on multiples of 8
        return k <= 24 or (k <= 64 and min(m, n) > 1 and any(extent % 8 for extent in (m, n, k)) and max(m, n) <= 96)
    return k <= 48 or min(m, n) <= 8


class SmallKernel:
    name = "small"

    def __init__(self, card: Card, precision: Precision, alignments: Alignments) -> None:
        self._card, self._precision, self._alignments = card, precision, alignments

    def applies(self, product: Multiply) -> bool:
        return can_run(product, self._precision) and is_fastest(product)

    def k_parts(self, product: Multiply) -> int | None:
        return 1 if self.applies(product) else None

    def bind(self, product: Multiply, overlaps_comm: bool) -> Launch:
        from distgemm.backends.cuda.kernels.launchers import bind_small

        return bind_small(product, self._card, self._alignments)
