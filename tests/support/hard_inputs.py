"""Operands that are hard on a fixed-point method."""

import numpy as np


def normal(random, shape, dtype):
    values = random.standard_normal(shape)
    return (values + 1j * random.standard_normal(shape) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def hard_operands(kind, dtype, m, n, k, seed=0):
    """A and B of a kind, whose name may end in a number that says how hard they are."""
    random = np.random.default_rng(seed)
    return reshaped(kind, normal(random, (m, k), dtype), normal(random, (k, n), dtype), random)


def reshaped(kind, a, b, random):
    """A and B, changed into operands of a kind."""
    dtype, info, (m, k), n = a.dtype, np.finfo(a.dtype), a.shape, b.shape[1]
    name = kind.rstrip("0123456789. ")
    degree, a, b = float(kind[len(name) :] or 0), a.copy(), b.copy()
    rows, terms, columns = np.linspace(0, 1, m)[:, None], np.linspace(0, 1, k), np.linspace(0, 1, n)
    match name:
        case "positive":
            a, b = (abs(x.real) + 1j * abs(x.imag) if dtype.kind == "c" else abs(x) for x in (a, b))
        case "range":
            a, b = (x * np.exp(degree * random.standard_normal(x.shape)) for x in (a, b))
        case "scaled lines":
            a, b = a * 2.0 ** random.integers(-50, 50, (m, 1)), b * 2.0 ** random.integers(-50, 50, n)
        case "scaled terms":
            factors = 2.0 ** random.integers(-30, 30, k)
            a, b = a * factors, b / factors[:, None]
        case "graded":
            a, b = a * 2 ** (-degree * (rows + terms)), b * 2 ** (-degree * (terms[:, None] + columns))
        case "graded inversely":
            a, b = a * 2 ** (-degree * terms), b * 2 ** (degree * terms[:, None])
        case "cancelling":
            half = k // 2
            a[:, half : 2 * half], b[half : 2 * half] = a[:, :half], -b[:half]
            b[-1] *= 1 + 4 * info.eps
        case "subnormal":
            a, b = a * (1000 * float(info.smallest_subnormal)), b * (float(info.max) / 64)
        case "subnormal results":  # down to those that round to 0
            root = float(info.smallest_normal) ** 0.5
            a, b = a * root * float(info.eps) ** (1.5 * rows), b * root / k
        case "near overflow":
            a, b = a * (float(info.max) / 8), b / k
        case "results near overflow":  # the largest part of an entry is up to 0.99 of the largest number
            root, sizes = float(info.max) ** 0.5, [abs(x.real) + abs(x.imag) for x in (a, b)]
            a, b = abs(a) * root, sizes[1] * root * 0.99 / float((sizes[0] @ sizes[1]).max())
        case "sparse":
            a, b = (x * (random.random(x.shape) < 0.1) for x in (a, b))
        case "zeros":
            a, b = (x * (random.random(x.shape) >= degree) for x in (a, b))
        case "zero lines":
            a[::2], b[:, 1::3] = 0, 0
        case "triangular":
            a, b = a * (terms <= rows), b * (terms[:, None] <= columns)
        case "banded":  # with diagonals that fall by `degree` bits in all
            distances = abs(terms - rows), abs(terms[:, None] - columns)
            a, b = (x * (far <= 0.25) * 2 ** (-4 * degree * far) for x, far in zip((a, b), distances))
        case "huge entry":  # which meets a 0, so that the other terms make the sum
            a[:, -1], b[-1] = a[:, -1] * 2**degree, 0
        case "ties":  # in some row, every value lies halfway between two units, and all round the same way
            a[:], b[:] = 1 + info.eps * 2.0 ** (np.arange(m)[:, None] % 8), 1
            a, b = (x * (1 + 1j) if dtype.kind == "c" else x for x in (a, b))
            a[:, -1], b[-1] = 2**degree, 0
        case "inverse":  # some rows of a matrix whose condition is 2^degree, and some columns of its inverse
            left, right = (np.linalg.qr(normal(random, (k, k), np.result_type(dtype, float)))[0] for _ in range(2))
            values = 2 ** (-degree * terms)
            a, b = (left[np.arange(m) % k] * values) @ right, right.conj().T / values @ left[np.arange(n) % k].conj().T
        case "small imaginary":
            a, b = (x.real + 1j * 2**-degree * x.imag for x in (a, b))
        case "small real":  # in A, so that the result's real parts are small too
            a, b = 2**-degree * a.real + 1j * a.imag, b.real + 1j * 2**-degree * b.imag
        case _:
            assert name == "normal"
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
