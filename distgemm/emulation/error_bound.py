"""The guard of emulated products: from a few integer sums over each line, the width that keeps the error bound.

Rounding a line to its unit α errs by at most α/2 a value, so an entry errs by at most (α‖b‖ + β‖a‖)·√k/2. To bound
|a|·|b| from below, each line gets a typical magnitude τ and a fullness f, the mean of min(|a|/τ, 1). As xy ≥ x + y − 1
on the unit square, |a|·|b| ≥ k·τa·τb·(fa + fb − 1). The quotient of the two bounds needs no product of A and B. Where
it says nothing, as for sparse lines, the width is one at which nothing is rounded at all.

With the last rounding, that makes 1 + √k roundoffs of |a|·|b|, which is below a native product's k from k = 3 on. With
fewer terms a line's peak is never rounded, which leaves at most k.

Every figure here comes from integers and correctly rounded operations, so all ranks and back ends agree on it.
Changing one changes users' reproducible results.
"""

from enum import IntEnum
from math import frexp, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distgemm.emulation.moduli import NONFINITE_MARK
from distgemm.problem.elements import ElementType
from distgemm.problem.precision import Precision

Table = NDArray[np.int64]  # indexed by field, then line
KEPT_BITS = 12  # of a magnitude, in the second round's sums
LOG_SHIFT = 40  # a float64's bits without this many stand for its logarithm
LOWEST_BIT_BIAS = 1024  # less the exponent of a value's lowest set bit, it is positive
WIDEST_GAP = 480  # in bits, between a line's peak and τ; beyond it the bound asks for more than any width anyway


class Field(IntEnum):
    """What two rounds over a line find. NaN and infinity count as 0 in all fields but their own."""

    PEAK = 0  # maximum: the bits of the magnitude as a float64
    FINENESS = 1  # maximum: LOWEST_BIT_BIAS less the exponent of the lowest set bit
    LOGS = 2
    NONZERO = 3
    NONFINITE = 4
    SQUARES = 5  # of upper bounds of the shifted real and imaginary parts
    CLIPPED = 6  # the shifted min(magnitude, τ), rounded down


MAXIMA, FIRST_SUMS, SECOND_SUMS = slice(Field.LOGS), slice(Field.LOGS, Field.SQUARES), slice(Field.SQUARES, None)


class RowShifts(NamedTuple):
    """What the second round takes from the first, for each line."""

    peak_shift: NDArray[np.int32]  # the power of two that gives the peak KEPT_BITS bits
    typical: NDArray[np.float64]  # τ
    typical_shift: NDArray[np.int32]


class RangeStats(NamedTuple):
    """The worst figures over an operand's lines. Lines of zeros, or with NaN or infinity, need no width."""

    unit: float = 0.0  # 2^norm / (τ√k)
    size: float = 0.0  # ‖line‖ / (τ√k)
    emptiness: float = 0.0  # 1 − f
    exact_width: float = 0  # at which nothing is rounded
    has_nonfinite: float = 0


def bounds_each_part(precision: Precision) -> bool:
    """Whether the bound holds for a complex result's real and imaginary parts separately, as a native product's does.

    A bound on the modulus alone lets a small part be rounded away. So the guard takes a line as 2k real values, of
    which a real operand's imaginary ones are 0. The lower bound holds however two lines' values are paired, and so for
    both parts. Reproducible products bound only the modulus, since another width would change their bits.
    """
    return precision.sums.is_complex and not precision.is_reproducible


def row_shifts(table: Table) -> RowShifts:
    """τ is about the geometric mean of the magnitudes that are not 0."""
    bits = table[Field.LOGS] // np.maximum(table[Field.NONZERO], 1) << LOG_SHIFT | 1 << LOG_SHIFT - 1
    peak, typical = table[Field.PEAK].view(np.float64), bits.view(np.float64)
    return RowShifts(KEPT_BITS - np.frexp(peak)[1], typical, KEPT_BITS - np.frexp(typical)[1])


def row_scales(table: Table, k: int) -> tuple[NDArray[np.float64], RangeStats]:
    """Each line's norm or mark, and their ranges."""
    shifts, squares, nonfinite = row_shifts(table), table[Field.SQUARES].astype(np.float64), table[Field.NONFINITE]
    half_bits = np.frexp(squares)[1] + 1 >> 1
    norms, has_nonfinite = half_bits - shifts.peak_shift, bool(nonfinite.any())
    marked = (np.where(nonfinite, NONFINITE_MARK + nonfinite, norms) if has_nonfinite else norms).astype(np.float64)
    counts = (squares > 0) & (nonfinite == 0)
    if not counts.any():
        return marked, RangeStats(has_nonfinite=has_nonfinite)

    lines = slice(None) if counts.all() else counts
    typical = np.ldexp(shifts.typical, shifts.typical_shift)
    scale = np.ldexp(1 / (typical * sqrt(k)), np.minimum(shifts.typical_shift - shifts.peak_shift, WIDEST_GAP))
    ranges = RangeStats(
        float(np.ldexp(scale, half_bits)[lines].max()),
        float((np.sqrt(squares) * scale)[lines].max()),
        1 - float((table[Field.CLIPPED] / (typical * k))[lines].min()),
        int((norms + table[Field.FINENESS])[lines].max()) - LOWEST_BIT_BIAS,
        has_nonfinite,
    )
    return marked, ranges


def usual_width(sums: ElementType, k: int) -> int:
    """The least width for data that is rounded at all. On normal data it errs less than a native product."""
    return _on_ladder(sums.digits + (k - 1).bit_length() // 2 - 1)


def safe_width(a: RangeStats, b: RangeStats, sums: ElementType, k: int) -> int:
    """A width at which rounding A and B costs each entry at most √k roundoffs of |A|·|B|."""
    exact = _on_ladder(int(max(a.exact_width, b.exact_width)))
    overlap = 1 - a.emptiness - b.emptiness
    if overlap < 1 / 64:
        return exact
    loss = (a.unit * b.size + b.unit * a.size) / (2 * overlap) * (sqrt(2) if sums.is_complex else 1)
    return min(exact, max(usual_width(sums, k), _on_ladder(sums.digits + frexp(loss)[1])))


def _on_ladder(width: int) -> int:
    """Few widths make few programs, and these nearly fill their moduli."""
    return (max(width, 14) + 1) // 4 * 4 + 2
