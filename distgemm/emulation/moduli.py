"""The arithmetic of emulated products: integers of a given width, their residues, and their exact sums.

A line is a row of op(A) or a column of op(B). With its 2-norm at most 2^norm, its values are rounded to
multiples of 2^(norm - width). Those integers are multiplied exactly, and each sum is rounded once. So the
bits of a result depend on the norms and the width, and on nothing else in this module.
"""

from enum import IntEnum
from functools import cached_property, lru_cache
from itertools import accumulate, product
from math import isqrt, prod
from operator import mul
from typing import NamedTuple

from distgemm.quantities import ceil_div

# Exact sums are kept in limbs of this many bits, one float64 array (a plane) for each limb.
LIMB_BITS = 40
_TOP_LIMB_BITS = 50
MOST_ADDENDS = 1 << (53 - LIMB_BITS)  # so many ranks can add their planes without rounding
WIDEST = 510
# A line with NaN or infinity has no norm. In its place stands this, plus the number of such values.
NONFINITE_MARK = 4096
# A value is split here, so that a small multiple of either half is exact in float64.
HALF_BITS = 38

_REAL_MODULI = (256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199, 197, 193, 191, 181, 179, 173)
# -1 has a square root modulo each of these, which turns a complex product into two real ones.
_COMPLEX_MODULI = (241, 233, 229, 221, 205, 197, 193, 181, 173, 157, 149, 137, 113, 109, 101, 97, 89, 73, 61, 53)


class Exactness(NamedTuple):
    width: int
    has_nonfinite: bool = False

    @property
    def limbs(self) -> int:
        """No sum, and no part of one, exceeds 4^width."""
        return 1 + max(0, ceil_div(2 * self.width - _TOP_LIMB_BITS, LIMB_BITS))

    @property
    def planes(self) -> int:
        """The last one counts infinite terms, if there are any."""
        return self.limbs + self.has_nonfinite


class CrtBasis:
    """The fewest moduli that determine the product of two integer lines whose norms are at most 2^width.

    A channel is one real product of residues. A complex modulus has two: with `root` for i, and with its negative.
    """

    def __init__(self, width: int, is_complex: bool) -> None:
        moduli = _COMPLEX_MODULI if is_complex else _REAL_MODULI
        # The margin lets a floating-point quotient find the multiple of the product that is nearest to a sum.
        enough = (1 << 2 * width + 1) * 1025 // 1024 + 1
        count = next(count for count, each in enumerate(accumulate(moduli, mul), 1) if each > enough)
        self.moduli, self.is_complex = moduli[:count], is_complex
        self.modulus = prod(self.moduli)
        self.limbs = ceil_div(self.modulus.bit_length() + 1, LIMB_BITS)
        self.channel_moduli = [p for p in self.moduli for _ in range(1 + is_complex)]
        self.channels = len(self.channel_moduli)
        self.shares = [2 ** (LIMB_BITS * place) / self.modulus for place in range(self.limbs)]  # of each limb's 1

    @cached_property
    def roots(self) -> tuple[int, ...]:
        return tuple(next(j for j in range(p) if j * j % p == p - 1) if self.is_complex else 0 for p in self.moduli)

    @cached_property
    def factors(self) -> dict[bool, list[list[int]]]:
        """For each channel, the multipliers of the low and high halves of a real and an imaginary part.

        The key says whether the values are to be conjugated.
        """
        return {
            conjugates: [
                [balanced(unit << shift, p) for unit in (1, sign * root) for shift in (0, HALF_BITS)]
                for p, root in zip(self.moduli, self.roots)
                for sign in signs[: 1 + self.is_complex]
            ]
            for conjugates, signs in ((False, (1, -1)), (True, (-1, 1)))
        }

    @cached_property
    def weights(self) -> list[list[list[int]]]:
        """The limbs of each modulus's weight in the Chinese remainder theorem, for a real and any imaginary part.

        A real part weighs the sum of a modulus's two channels, and an imaginary part their difference.
        """

        def weight(p: int, divisor: int) -> list[int]:
            others = self.modulus // p
            return self.in_limbs(others * balanced(pow(others * divisor, -1, p), p))

        if not self.is_complex:
            return [[weight(p, 1) for p in self.moduli]]
        return [[weight(p, 2) for p in self.moduli], [weight(p, 2 * j) for p, j in zip(self.moduli, self.roots)]]

    def in_limbs(self, value: int) -> list[int]:
        limbs = []
        for _ in range(self.limbs - 1):
            limbs.append(balanced(value, 1 << LIMB_BITS))
            value = value - limbs[-1] >> LIMB_BITS
        return [*limbs, value]


crt_basis = lru_cache(maxsize=256)(CrtBasis)


def balanced(value: int, modulus: int) -> int:
    return (value + modulus // 2) % modulus - modulus // 2


def widest_single_pass(is_complex: bool) -> int:
    return 70 if is_complex else 74


class Part(IntEnum):
    """What is taken of each value, where it is not a digit. Digits are numbered from 0, and have a limb's bits."""

    WHOLE = -1
    SIGN = -2  # 0 for NaN
    INFINITE_SIGN = -3  # 0 for all but the infinities


class Pass(NamedTuple):
    """One exact product of a part of A and a part of B."""

    a: int
    b: int
    basis: CrtBasis
    plane: int  # to which its lowest limb is added

    @property
    def counts_infinities(self) -> bool:
        return Part.SIGN in (self.a, self.b)


def passes(exactness: Exactness, k: int, is_complex: bool) -> list[Pass]:
    """The passes over `k` terms, which may be only some of a line's.

    An entry is infinite if all its terms with a NaN or infinite factor are infinities of one sign. The last two
    passes add up those signs, and the lines' marks tell how many terms there are.
    """
    length_bits = isqrt(k * (1 + is_complex)).bit_length()
    if exactness.width <= widest_single_pass(is_complex):
        found = [Pass(Part.WHOLE, Part.WHOLE, crt_basis(exactness.width, is_complex), 0)]
    else:
        basis, digits = crt_basis(LIMB_BITS + length_bits, is_complex), range(exactness.width // LIMB_BITS + 1)
        found = [Pass(a, b, basis, a + b) for a, b in product(digits, digits)]
    if exactness.has_nonfinite:
        basis, signs = crt_basis(length_bits, is_complex), (Part.SIGN, Part.INFINITE_SIGN)
        found += [Pass(*parts, basis, exactness.limbs) for parts in (signs, signs[::-1])]
    return found
