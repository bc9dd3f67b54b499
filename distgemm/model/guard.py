"""The guard of emulated products: from a few integer sums over each line, the width that keeps the error bound.

Rounding a line to its unit α errs by at most α/2 a value, so an entry errs by at most (α‖b‖ + β‖a‖)·√k/2. To bound
|a|·|b| from below, each line gets a typical magnitude τ and a fullness f, the mean of min(|a|/τ, 1). As xy ≥ x + y − 1
on the unit square, |a|·|b| ≥ k·τa·τb·(fa + fb − 1). The quotient of the two bounds needs no product of A and B. Where
it says nothing, as for sparse lines, the width is one at which nothing is rounded at all.

Every figure here comes from integers and correctly rounded operations, so all ranks and back ends agree on it.
Changing one changes users' reproducible results.
"""

from enum import IntEnum
from math import frexp, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distgemm.model.elements import ElementType
from distgemm.model.exact import NONFINITE_MARK

Table = NDArray[np.int64]  # indexed by field, then line
KEPT_BITS = 12  # of a magnitude, in the second round's sums
LOG_SHIFT = 40  # a float64's bits without this many stand for its logarithm
LOWEST_BIT_BIAS = 1024  # less the exponent of a value's lowest set bit, it is positive


class First(IntEnum):
    """The first round's fields. NaN and infinity count as 0 in all but their own."""

    PEAK = 0  # maximum: the bits of the magnitude as a float64
    FINENESS = 1  # maximum: LOWEST_BIT_BIAS less the exponent of the lowest set bit
    LOGS = 2
    NONZERO = 3
    NONFINITE = 4


MAXIMA = 2  # the first round's leading fields, which are not sums


class Guide(IntEnum):
    """What the second round knows of each line."""

    PEAK_SHIFT = 0  # the power of two that gives the peak KEPT_BITS bits
    TYPICAL = 1  # the bits of τ
    TYPICAL_SHIFT = 2


class Second(IntEnum):
    SQUARES = 0  # of upper bounds of the shifted real and imaginary parts
    CLIPPED = 1  # the shifted min(magnitude, τ), rounded down


class Spread(NamedTuple):
    """The worst figures over an operand's lines. Lines of zeros, or with NaN or infinity, need no width."""

    unit: float = 0.0  # 2^norm / (τ√k)
    size: float = 0.0  # ‖line‖ / (τ√k)
    emptiness: float = 0.0  # 1 − f
    exact_width: int = 0
    has_nonfinite: bool = False

    def joined(self, other: "Spread") -> "Spread":
        return Spread(*map(max, self, other))  # type: ignore[arg-type]


def guides_for(first: Table) -> Table:
    """τ is about the geometric mean of the magnitudes that are not 0."""
    typical = first[First.LOGS] // np.maximum(first[First.NONZERO], 1) << LOG_SHIFT | 1 << LOG_SHIFT - 1
    peak_shift, typical_shift = (
        KEPT_BITS - np.frexp(bits.view(np.float64))[1] for bits in (first[First.PEAK], typical)
    )
    return np.array([peak_shift, typical, typical_shift], np.int64)


def judge(first: Table, guides: Table, second: Table, k: int) -> tuple[NDArray[np.float64], Spread]:
    """Each line's norm or mark, and their spread."""
    squares, nonfinite = second[Second.SQUARES], first[First.NONFINITE]
    half_bits = (np.frexp(squares.astype(np.float64))[1] + 1) // 2
    norms = half_bits - guides[Guide.PEAK_SHIFT]
    marked = np.where(nonfinite > 0, NONFINITE_MARK + nonfinite, norms).astype(np.float64)
    counts = (squares > 0) & (nonfinite == 0)
    if not counts.any():
        return marked, Spread(has_nonfinite=bool(nonfinite.any()))

    peak_shift, typical_bits, typical_shift = guides[:, counts]
    typical = np.ldexp(typical_bits.view(np.float64), typical_shift)
    # Beyond this gap the bound asks for more than the widest width anyway.
    scale = np.ldexp(1 / (typical * sqrt(k)), np.minimum(typical_shift - peak_shift, 480))
    spread = Spread(
        float(np.ldexp(scale, half_bits[counts]).max()),
        float((np.sqrt(squares[counts]) * scale).max()),
        1 - float((second[Second.CLIPPED, counts] / (typical * k)).min()),
        int((norms + first[First.FINENESS] - LOWEST_BIT_BIAS)[counts].max()),
        bool(nonfinite.any()),
    )
    return marked, spread


def usual_width(sums: ElementType, k: int) -> int:
    """The least width for data that is rounded at all. On normal data it errs less than a native product."""
    return _on_ladder(sums.digits + (k - 1).bit_length() // 2 - 1)


def safe_width(a: Spread, b: Spread, sums: ElementType, k: int) -> int:
    """A width at which rounding A and B costs each entry at most √k roundoffs of |A|·|B|."""
    exact = _on_ladder(max(a.exact_width, b.exact_width))
    overlap = 1 - a.emptiness - b.emptiness
    if overlap < 1 / 64:
        return exact
    loss = (a.unit * b.size + b.unit * a.size) / (2 * overlap) * (sqrt(2) if sums.is_complex else 1)
    return min(exact, max(usual_width(sums, k), _on_ladder(sums.digits + frexp(loss)[1])))


def _on_ladder(width: int) -> int:
    """Few widths make few programs, and these nearly fill their moduli."""
    return (max(width, 14) + 1) // 4 * 4 + 2
