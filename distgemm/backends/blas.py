"""A local product in the terms of a column-major BLAS."""

from collections.abc import Iterator
from typing import NamedTuple

from distgemm.ir.operations import Multiply
from distgemm.layout.view import View
from distgemm.problem.refs import Ref
from distgemm.quantities import round_up

LARGEST_DIMENSION = 2**31 - 1


class Matrix(NamedTuple):
    """A matrix as it is stored: column-major, before `op`."""

    ref: Ref
    op: str  # "N", "T" or "C"
    rows: int
    columns: int
    ld: int


class BlasCall(NamedTuple):
    """d = op(left) · op(right). A row-major destination is served as Dᵀ = Bᵀ · Aᵀ, which is `swapped`."""

    left: Matrix
    right: Matrix
    d: Matrix
    swapped: bool


def transposed(view: View) -> View:
    ndim = len(view.shape)
    return view.permute([*range(ndim - 2), ndim - 1, ndim - 2])


def transposed_product(product: Multiply) -> Multiply:
    """Dᵀ = Bᵀ · Aᵀ, in the same memory."""
    swapped = Multiply(product.b, product.a, product.dest, product.epilog, product.accumulate)
    a, b, *results = [transposed(ref.view) for ref in (swapped.a, swapped.b, *swapped.results)]
    return swapped.with_views(a, b, results)


def as_matrix(ref: Ref, swapped: bool, op: str) -> Matrix | None:
    """The matrices of `ref`, transposed if `swapped`, as `op` of a column-major matrix, if they are one."""
    if ref.conjugated != (op == "C"):
        return None
    shape, strides = ref.view.shape, ref.view.strides
    down, across = (-1, -2) if swapped != (op != "N") else (-2, -1)
    rows, columns, row_stride, ld = shape[down], shape[across], strides[down], strides[across]
    if columns == 1:
        ld = round_up(rows, 16)  # never used to address an element, so any aligned value will do
    if (rows > 1 and row_stride != 1) or not rows <= ld <= LARGEST_DIMENSION:
        return None
    return Matrix(ref, op, rows, columns, ld)


def blas_calls(product: Multiply) -> Iterator[BlasCall]:
    """Every way to pass the product's matrices as they lie. Only vectors give more than one."""
    for swapped in (True, False):
        if (d := as_matrix(product.dest, swapped, "N")) is None:
            continue
        first, second = (product.b, product.a) if swapped else (product.a, product.b)
        for left_op in "C" if first.conjugated else "TN":
            if left := as_matrix(first, swapped, left_op):
                for right_op in "C" if second.conjugated else "NT":
                    if right := as_matrix(second, swapped, right_op):
                        yield BlasCall(left, right, d, swapped)
