"""Products in Python's integers, and the errors of results as shares of their bounds."""

from fractions import Fraction

import numpy as np

_fractions = np.vectorize(lambda x: Fraction(float(x)), otypes=[object])


def _integers(values):
    """Integers, and the power of two that scales them to the real values."""
    fractions, exponents = np.frexp(values.astype(float))
    least = int(exponents.min())
    digits = (fractions * 2.0**53).astype(np.int64).astype(object)
    return digits << (exponents - least).astype(object), Fraction(2) ** (least - 53)


def _products(a, b):
    """A·B and |A|·|B| of real matrices, as fractions."""
    (x, x_unit), (y, y_unit) = _integers(a), _integers(b)
    return x @ y * (x_unit * y_unit), abs(x) @ abs(y) * (x_unit * y_unit)


def _parts(x):
    """Each row's real parts, and then its imaginary ones."""
    return np.hstack([x.real, x.imag])


def _real_form(x):
    """The real matrix by which the `_parts` of another are multiplied."""
    return np.block([[x.real, x.imag], [-x.imag, x.real]])


def worst_error(d, a, b):
    """The largest error of an entry, in modulus, as a share of (2 + √k) roundoffs of |A|·|B|."""
    info, n = np.finfo(d.dtype), d.shape[1]
    magnitudes = _products(*(np.abs(x.astype(np.complex128)) for x in (a, b)))[0]
    allowed = magnitudes * Fraction((2 + np.sqrt(a.shape[-1])) * float(info.eps) / 2)
    squares = (_fractions(_parts(d)) - _products(_parts(a), _real_form(b))[0]) ** 2
    bounds = allowed + Fraction(float(info.smallest_subnormal))
    return float(((squares[:, :n] + squares[:, n:]) / bounds**2).max()) ** 0.5


def error_shares(d, a, b, alpha=1, beta=0, c=None):
    """The largest error of alpha·A·B + beta·C, as a share of the native bound and of an emulated product's.

    These are γ(k) = k·u / (1 − k·u) and (2 + √k)·u times |A|·|B|. The real and imaginary parts of a complex product are
    held to them separately, as real sums whose 2k terms make the first γ(2k). Each multiplication may also underflow,
    and an emulated sum only once. Alpha and beta add their own roundings.
    """
    info, is_complex = np.finfo(d.dtype), d.dtype.kind == "c"
    left, right = (_parts, _real_form) if is_complex else (np.asarray, np.asarray)
    u, underflow = Fraction(float(info.eps)) / 2, Fraction(float(info.smallest_subnormal)) / 2
    terms, (exact, sizes) = left(a).shape[1], _products(left(a), right(b))
    roundings = gain = 0
    if alpha != 1 or beta:
        x, y = (_fractions(right(np.eye(d.shape[1], dtype=d.dtype) * each)) for each in (alpha, beta))
        addend = _fractions(left(c if beta else np.zeros_like(d)))
        exact, sizes = exact @ x + addend @ y, sizes @ abs(x) + abs(addend) @ abs(y)
        roundings, gain = 2 + is_complex, abs(x).sum(axis=0).max()
    errors = abs(_fractions(left(d)) - exact)

    def share(roundoffs, underflows):
        gamma = (roundoffs + roundings) * u / (1 - (roundoffs + roundings) * u)
        lost = (underflows * max(gain, 1) + 2 * roundings) * underflow * (1 + gamma)
        return float(min((errors / (gamma * sizes + lost)).max(), 2**1000))

    return share(terms, terms), share(2 + Fraction(a.shape[1] ** 0.5), 1)


def correctly_rounded(a, b):
    """A·B for real float64 operands, rounded once."""
    return np.vectorize(float)(_products(a, b)[0])
