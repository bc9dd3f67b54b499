"""Products in Python's integers, and data that is hard on a fixed-point method."""

from fractions import Fraction

import numpy as np

_UNIT_BITS = 1074


def _integers(values):
    return np.vectorize(lambda x: int(Fraction(float(x)) * 2**_UNIT_BITS), otypes=[object])(values)


def exact_product(a, b):
    """The real and any imaginary parts of A·B, as fractions."""
    (ar, ai), (br, bi) = ((_integers(x.real), _integers(x.imag)) for x in (a, b))
    is_complex = "c" in (a.dtype.kind, b.dtype.kind)
    parts = [ar @ br - ai @ bi, ar @ bi + ai @ br] if is_complex else [ar @ br]
    return [part * Fraction(1, 4**_UNIT_BITS) for part in parts]


def worst_error(d, a, b):
    """The largest error of an entry, as a share of the promised (2 + √k) roundoffs of |A|·|B|."""
    info, worst = np.finfo(d.dtype), 0.0
    (magnitudes,) = exact_product(*(np.abs(x.astype(np.complex128)) for x in (a, b)))
    allowed = magnitudes * Fraction((2 + np.sqrt(a.shape[-1])) * float(info.eps) / 2)
    exact = exact_product(a, b)
    for index in np.ndindex(d.shape):
        errors = [Fraction(float(x)) - part[index] for x, part in zip((d[index].real, d[index].imag), exact)]
        bound = allowed[index] + Fraction(float(info.smallest_subnormal))
        worst = max(worst, float(sum(error**2 for error in errors) / bound**2) ** 0.5)
    return worst


def correctly_rounded(a, b):
    """A·B for real float64 operands, rounded once."""
    return np.vectorize(float)(exact_product(a, b)[0])


def normal(random, shape, dtype):
    values = random.standard_normal(shape)
    return (values + 1j * random.standard_normal(shape) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def hard_operands(kind, dtype, m, n, k, seed=0):
    random, info = np.random.default_rng(seed), np.finfo(dtype)
    a, b = normal(random, (m, k), dtype), normal(random, (k, n), dtype)
    if kind == "positive":
        a, b = (abs(x.real) + 1j * abs(x.imag) if x.dtype.kind == "c" else abs(x) for x in (a, b))
    elif kind.startswith("range"):
        a, b = (x * np.exp(float(kind.split()[1]) * random.standard_normal(x.shape)) for x in (a, b))
    elif kind == "scaled lines":
        a, b = a * 2.0 ** random.integers(-50, 50, (m, 1)), b * 2.0 ** random.integers(-50, 50, n)
    elif kind == "scaled terms":
        factors = 2.0 ** random.integers(-30, 30, k)
        a, b = a * factors, b / factors[:, None]
    elif kind == "cancelling":
        half = k // 2
        a[:, half : 2 * half], b[half : 2 * half] = a[:, :half], -b[:half]
        b[-1] *= 1 + 4 * info.eps
    elif kind == "subnormal":
        a, b = a * (1000 * float(info.smallest_subnormal)), b * (float(info.max) / 64)
    elif kind == "near overflow":
        a, b = a * (float(info.max) / 8), b / k
    elif kind == "sparse":
        a, b = (x * (random.random(x.shape) < 0.1) for x in (a, b))
    elif kind == "zero lines":
        a[::2], b[:, 1::3] = 0, 0
    else:
        assert kind == "normal"
    return a.astype(dtype), b.astype(dtype)


def scrambled(shape, dtype, salt, spread=0):
    """Full significands from integer arithmetic alone, so that no release of NumPy or libm can change them."""

    def real(salt):
        words = np.arange(1, np.prod(shape) + 1, dtype=np.uint64) + np.uint64(salt << 32)
        for multiplier in (0x9E3779B97F4A7C15, 0xD1B54A32D192ED03):
            words *= np.uint64(multiplier)
            words ^= words >> np.uint64(29)
        exponents = (words % np.uint64(2 * spread + 1)).astype(np.int32) - spread
        return np.ldexp((words.view(np.int64) >> 11).astype(float), exponents - 52).reshape(shape)

    values = real(salt)
    return (values + 1j * real(salt + 100) if np.dtype(dtype).kind == "c" else values).astype(dtype)
