"""What the time of a local product depends on.

Cost models use plain arithmetic only, so that one formula prices a single product in Python's numbers and thousands
of candidate tiles in NumPy's arrays.
"""

from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

from distgemm.backends.rules import VECTOR_BYTES, Alignments, Figure, alignment
from distgemm.layout.view import View
from distgemm.problem.elements import ElementType
from distgemm.problem.refs import Ref

# A thin product with a long k is folded even if its result must then be copied into place.
THIN_SIDE, LONG_K = 64, 256
_MOST_WASTED_BYTES = 48  # of the gap after a line: memory moves in whole sectors
_PARTIAL_WRITE_BYTES = 32  # the sectors at the ends of such a line are read before they are written


class Workload(NamedTuple):
    """A batch of products, or many candidates for one, whose operands lie alike."""

    batch: Figure
    m: Figure
    n: Figure
    k: Figure
    a: ElementType
    b: ElementType
    nbytes: Figure  # to and from memory, with a shared operand counted once
    alignment: int  # the bytes, up to VECTOR_BYTES, that divide the start and the length of every line
    folds_into_m: bool  # whether the batch can become part of that axis
    folds_into_n: bool
    is_gram: bool = False  # whether it is a `MultiplyGram`

    def folded(self) -> "Workload":
        """The workload with its batch made part of m or n, if it can be."""
        if self.folds_into_m:
            return self._replace(batch=1, m=self.batch * self.m)
        return self._replace(batch=1, n=self.batch * self.n) if self.folds_into_n else self


def workload(extents: Sequence[Figure], a: Ref, b: Ref, d: Ref, alignments: Alignments) -> Workload:
    """Products with these extents (the batch axes, m, n, k), on operands that lie as the refs do."""
    *batch, m, n, k = extents
    nbytes, aligned = [], VECTOR_BYTES
    for ref, elements, penalty in ((a, m * k, 0), (b, k * n, 0), (d, m * n, _PARTIAL_WRITE_BYTES)):
        size, (length, pitch) = ref.type.size, _lines(ref.view)
        matrices = prod(extent for extent, stride in zip(batch, ref.view.strides) if stride)
        gap = min(max(pitch - length, 0) * size, _MOST_WASTED_BYTES)
        gap += penalty if gap else 0
        nbytes.append(matrices * elements * (size + gap / length))
        aligned = gcd(aligned, alignment(ref, alignments, length, pitch))

    is_long = a.view.shape[-1] >= LONG_K
    folds = (
        not any(shared.view.strides[:-2])
        and continues(other.view, side)
        and (continues(d.view, side) or (is_long and d.view.shape[side] < THIN_SIDE))
        for shared, other, side in ((b, a, -2), (a, b, -1))
    )
    return Workload(prod(batch), m, n, k, a.type, b.type, sum(nbytes), aligned, *folds)


def _lines(view: View) -> tuple[int, int]:
    """The length of a matrix's contiguous lines, and the distance between them."""
    (rows, columns), (row_stride, column_stride) = view.shape[-2:], map(abs, view.strides[-2:])
    if row_stride < column_stride or (row_stride == column_stride and rows > columns):
        rows, columns, row_stride = columns, rows, column_stride
    return max(columns, 1), row_stride if rows > 1 else columns


def continues(view: View, side: int) -> bool:
    """Whether the last batch axis and `side` can be walked as one axis."""
    (batch, extent), (step, stride) = ((each[-3], each[side]) for each in (view.shape, view.strides))
    return extent == 1 or step == extent * stride or stride == batch * step


def either(condition: Figure, if_true: Figure, if_false: Figure) -> Figure:
    """`numpy.where` for finite figures, without its cost on plain numbers."""
    return condition * if_true + (1 - condition) * if_false


def smaller(x: Figure, y: Figure) -> Figure:
    return either(x < y, x, y)


def larger(x: Figure, y: Figure) -> Figure:
    return either(x > y, x, y)


def overlapped(*seconds: Figure) -> Figure:
    """The time of activities that run side by side: the longest one's, and more where others come close to it."""
    return sum((each * each) ** 2 for each in seconds) ** 0.25
