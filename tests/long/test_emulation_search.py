"""A seeded search for operands on which an emulated product exceeds its bound or a native product's."""

import numpy as np
import pytest
from support.exact import error_shares
from support.hard_inputs import normal, reshaped
from support.memory import Embedded

import distgemm as dg

# With the most that each kind's number may be.
MIXTURES = {"range": 2, "graded": 16, "graded inversely": 16, "zeros": 0.5, "banded": 8, "huge entry": 24, "ties": 16}
PLAIN = "normal", "positive", "cancelling", "zero lines", "triangular", "sparse"
SCALINGS = "normal", "normal", "subnormal results"


def mixed_operands(random, dtype, m, n, k):
    """Normal data, made into up to three kinds in turn."""
    most = MIXTURES | ({"small imaginary": 30, "small real": 30} if np.dtype(dtype).kind == "c" else {})
    kinds = [*PLAIN, *(f"{name} {random.random() * degree:.2f}" for name, degree in most.items())]
    chosen = [*map(str, random.choice(kinds, random.integers(1, 4), replace=False)), str(random.choice(SCALINGS))]
    a, b = normal(random, (m, k), dtype), normal(random, (k, n), dtype)
    for kind in chosen:
        a, b = reshaped(kind, a, b, random)
    return chosen, a, b


def search(seed, count):
    """Yields the kinds, whether the product was emulated, and the two shares, for `count` products of one plan."""
    random = np.random.default_rng(seed)
    dtype, k = np.dtype("fdFD"[seed % 4]), int(random.choice([1, 2, 3, 4, 5, 8, 17, 64, 255, 256, 1100]))
    m, n, (real_side, conjugates, swaps) = 8, 2, random.random(3) < 0.3
    types = [dtype, np.finfo(dtype).dtype if real_side else dtype][:: -1 if swaps else 1]
    shapes = ((n, k), (m, k)) if swaps else ((m, k), (n, k))
    arrays = [Embedded(random, shape, each).array for shape, each in zip(shapes, types)]
    flag = "conjugate_transpose_b" if conjugates else "transpose_b"
    with dg.plan(*arrays, options=dg.MatmulOptions(compute_type="emulated", **{flag: True})) as plan:
        for _ in range(count):
            kinds, a, b = mixed_operands(random, dtype, m, n, k)
            for array, values in zip(arrays, (b.T, a) if swaps else (a, b.T)):
                array[...] = values if array.dtype == dtype else values.real
            d = plan(*arrays)
            a, b = arrays[0], (arrays[1].conj() if conjugates else arrays[1]).T
            yield (*kinds, k), plan.stats.kernel == "emulated", *error_shares(d, a, b)


@pytest.mark.parametrize("seed", range(32))
def test_mixed_kinds_strides_and_types(seed):
    found = list(search(seed, 16))
    assert any(is_emulated for _, is_emulated, _, _ in found)
    for kinds, is_emulated, native, emulated in found:
        assert native <= 1 and (emulated <= 1 or not is_emulated), kinds
