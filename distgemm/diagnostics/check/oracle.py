"""Inputs whose exact product is known at any size. Nothing here uses distgemm or a BLAS.

An array repeats a small table of random whole numbers, so a product repeats the tables' product. The periods are
primes, which no tile or stripe is a multiple of, so an element that lands in the wrong place shows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Table = NDArray[Any]
Indices = Sequence[NDArray[np.intp]]  # the global indices of a piece, along each axis

FP8_TOLERANCE = 2.0**-7  # their tensor cores keep fewer bits of a sum than float32 has
_BATCH_PERIOD, _PERIODS = 5, (127, 113, 131)  # then of m, n and k
_SMALL = (-3, -2, -1, 1, 2, 3)  # every type holds these


def small_integers(random: np.random.Generator, shape: Sequence[int]) -> Table:
    return random.choice(_SMALL, tuple(shape))


def moved_table() -> Table:
    """For an array that is only moved and added. float32 holds its sums."""
    return np.random.default_rng(0).integers(-(2**20), 2**20, _PERIODS[:2]).astype(np.float64)


def product_tables(extents: Sequence[int], is_complex: bool, digits: int | None) -> tuple[Table, Table, Table]:
    """The tables of A, B and A·B, for extents of an optional batch, m, n and k.

    With `digits`, one column of A is so large that the sums take nearly that many bits, and a lower precision shows.
    """
    *batch, m, n, k = map(min, extents, (_BATCH_PERIOD, *_PERIODS)[-len(extents) :])
    random = np.random.default_rng(list(extents))
    a, b = (small_integers(random, (1 + is_complex, *batch, *sides)) for sides in ((m, k), (k, n)))
    repeats = np.bincount(np.arange(extents[-1]) % k)
    if digits:
        largest = 2**digits // (16 * int(repeats[0]))
        a[..., 0] = random.integers(-largest, largest, a.shape[:-1])
    # NumPy multiplies integers in loops of its own.
    weighted = a * repeats
    if not is_complex:
        return a[0].astype(float), b[0].astype(float), (weighted[0] @ b[0]).astype(float)
    real, imaginary = weighted[0] @ b[0] - weighted[1] @ b[1], weighted[0] @ b[1] + weighted[1] @ b[0]
    return a[0] + 1j * a[1], b[0] + 1j * b[1], real + 1j * imaginary


def whole_product(extents: Sequence[int], is_complex: bool) -> list[Table]:
    """A, B and A·B in full, for extents m, n and k."""
    (m, n, k), tables = map(np.arange, extents), product_tables(extents, is_complex, None)
    return [piece_of(table, indices, table.dtype) for table, indices in zip(tables, ((m, k), (k, n), (m, n)))]


def addend(table: Table, rank: int, ranks: int) -> Table:
    """One of `ranks` tables that sum to `table`, and of which none can be left out."""
    own, following = (np.random.default_rng(each % ranks).choice(_SMALL, table.shape) for each in (rank, rank + 1))
    noise: Table = own - following
    return table + noise if rank == 0 else noise


def piece_of(table: Table, indices: Indices, dtype: np.dtype[Any]) -> Table:
    """Some elements of the array that repeats `table`, rounded to `dtype`."""
    values = table.astype(dtype)
    for axis in reversed(range(table.ndim)):
        values = values.take(indices[axis] % table.shape[axis], axis)
    return values


def error_of(result: Table, right: Table) -> float:
    """The largest difference over the largest right value. It is infinite for a wrong shape, NaN or infinity."""
    if result.shape != right.shape:
        return np.inf
    if np.array_equal(result.reshape(-1).view(np.uint8), right.reshape(-1).view(np.uint8)):
        return 0.0
    wide = np.complex128 if right.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        error = float(np.abs(result.astype(wide) - right.astype(wide)).max() / max(np.abs(right.astype(wide)).max(), 1))
    return np.inf if np.isnan(error) else error
