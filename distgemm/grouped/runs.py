"""Finds the products that differ only in their number of rows, and lie one below another."""

import numpy as np

from distgemm.backends.cuda.kernels.wgmma import MultiplyRuns
from distgemm.grouped.tables import Blocks, Products
from distgemm.layout.view import View
from distgemm.problem.refs import Ref

SHORTEST_SIDE = 64  # with a shorter n or k the kernel's tiles are mostly empty


def as_runs(products: Products, is_scaled: bool) -> MultiplyRuns | None:
    """None unless the products are of a half type, and of that form."""
    a, b, dest, _, c = products
    if a.buffer.type.size != 2 or c or a.length != dest.length:
        return None
    columns = np.array([*b[1:5], *a[3:5], *dest[3:5]])
    k, n, *strides = columns[:4, 0].tolist()
    if min(k, n) < SHORTEST_SIDE or (columns != columns[:, :1]).any():
        return None
    if not (left := _matrix(a)) or not (result := _matrix(dest)):
        return None
    first = int(b.offset.min())
    step = int(np.gcd.reduce(b.offset - first))
    matrices = (b.offset - first) // max(step, 1)
    right = b.buffer.seen_as(View(first, (int(matrices.max()) + 1, k, n), (step, *strides)))
    return MultiplyRuns(left, right, result, dest.rows, matrices, is_scaled=is_scaled)


def _matrix(blocks: Blocks) -> Ref | None:
    """Blocks of equal widths and strides as one matrix, if each continues the one before."""
    offset, _, columns, down, across = (int(column[0]) for column in blocks[:5])
    if (np.diff(blocks.offset) != blocks.rows[:-1] * down).any():
        return None
    return blocks.buffer.seen_as(View(offset, (int(blocks.rows.sum()), columns), (down, across)))
