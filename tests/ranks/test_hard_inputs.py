"""Emulation keeps the native error bound in every entry, whichever product the guard chooses."""

from contextlib import contextmanager

import numpy as np
import pytest
from support.exact import error_shares
from support.forcing import emulate_everything
from support.hard_inputs import hard_operands, normal
from support.memory import poisoned, to_host

import distgemm as dg

pytestmark = [pytest.mark.mpi, pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])]
M, N, K = 8, 2, 257
OPTIONS = {"compute_type": "emulated"}
# The kinds of data that are emulated over K terms, by the most digits for which they are.
EMULATED_UP_TO = {
    53: "normal, positive, range 1, scaled lines, graded 6, graded inversely 6, cancelling, subnormal results, "
    "near overflow, results near overflow, zeros 0.25, zero lines, huge entry 12, ties 7, ties 8, ties 9, ties 10, "
    "small imaginary 4",
    24: "range 3, graded 30, graded inversely 30, huge entry 30, banded 20, small imaginary 20, small real 20",
    0: "scaled terms, graded 60, huge entry 100, banded 60, small imaginary 70",
}
# These need about the widest single pass for float64, so that the seed decides.
BORDERLINE = "subnormal", "sparse", "triangular", "banded"


@pytest.fixture(autouse=True, params=["asked", pytest.param("by default", marks=pytest.mark.gpu)])
def how(request, world, monkeypatch):
    if request.param == "by default":
        if world.size > 1:
            pytest.skip("each rank has a guard of its own")
        emulate_everything(monkeypatch, reduces=True)
        monkeypatch.setitem(OPTIONS, "compute_type", None)


@contextmanager
def planned(world, dtype, m, n, k, has_c=False):
    """A function that multiplies stripes of k, checks the bound, and returns D and whether it was emulated."""
    keywords = {"a_layout": dg.Sharded("k"), "b_layout": dg.Sharded("k"), "split": "k"}
    keywords |= {"options": dg.MatmulOptions(**OPTIONS)} | ({"alpha": 2, "beta": 2} if has_c else {})
    breaches = []

    def arrays(a, b, c):
        return world.shard(a, 1), world.shard(b, 0), world.put(c) if has_c else None

    def multiply(label, a, b, c=None, finite=np.s_[:], **scalars):
        """Only the rows and columns `finite` are checked."""
        d = to_host(plan(*arrays(a, b, c), out=world.put(poisoned((m, n), dtype)), **scalars))
        is_emulated = plan.stats.kernel == "emulated"
        if world.is_last:
            addend = c[finite, finite] if has_c else None
            native, emulated = error_shares(d[finite, finite], a[finite], b[:, finite], c=addend, **scalars)
            if native > 1 or (is_emulated and emulated > 1):
                breaches.append((label, plan.stats.kernel, native, emulated))
        return d, is_emulated

    a, b, c = (np.zeros(shape, dtype) for shape in ((m, k), (k, n), (m, n)))
    with dg.plan(*arrays(a, b, c), out=world.put(c), **keywords) as plan:
        yield multiply
    assert not breaches


def test_every_kind_of_data(world, dtype):
    """Several ranks take fewer kinds: there it is the guard's agreement that is at stake."""
    digits, is_complex = np.finfo(dtype).nmant + 1, np.dtype(dtype).kind == "c"
    expected = {kind: digits <= most for most, kinds in EMULATED_UP_TO.items() for kind in kinds.split(", ")}
    expected |= dict.fromkeys(BORDERLINE, digits == 24 or None)
    kinds = [kind for kind in expected if is_complex or not kind.startswith("small")]
    with planned(world, dtype, M, N, K) as multiply:
        for kind in kinds if world.size == 1 else kinds[world.size % 7 :: 7] + ["small imaginary 20"] * is_complex:
            _, is_emulated = multiply(kind, *hard_operands(kind, dtype, M, N, K))
            assert expected[kind] in (is_emulated, None), kind


def test_few_terms(world, dtype):
    """The native bound is tightest here, and the guard allows several passes."""
    kinds = "normal", "range 1", "graded inversely 30", "subnormal", "subnormal results", "sparse", "triangular"
    for k in (1, 2, 3) if world.size == 1 else (2,):
        with planned(world, dtype, 5, 5, k) as multiply:
            for kind in kinds if world.size == 1 else kinds[2:3]:
                assert multiply((kind, k), *hard_operands(kind, dtype, 5, 5, k))[1], (kind, k)


def test_a_nearly_singular_matrix_times_its_inverse(world, dtype):
    a, b = hard_operands(f"inverse {np.finfo(dtype).nmant - 2}", dtype, 4, 4, 40)
    with planned(world, dtype, 4, 4, 40) as multiply:
        assert multiply("inverse", a, b)[1]


def test_a_long_chain_of_products(world, dtype):
    """A dense factor makes the rows parallel. Then a triangular one drives the columns out of the guard's reach."""
    random, choices = np.random.default_rng(0), []
    x, dense = normal(random, (2, 6), dtype), normal(random, (6, 6), dtype) / 3
    triangular = np.triu(dense, 1) + np.diag(0.9 * 2 ** np.linspace(-45, 0, 6)).astype(dtype)
    with planned(world, dtype, 2, 6, 6) as multiply:
        for step, factor in enumerate([dense] * (30 if world.size == 1 else 2) + [triangular] * 4):
            x, is_emulated = multiply(step, x, factor)
            choices.append(is_emulated)
    assert all(choices[:-4]) and not all(choices)


def test_nan_and_infinity_get_the_native_product(world, dtype):
    with planned(world, dtype, 3, 3, 20) as multiply:
        for side, value in enumerate((np.nan, np.inf, -np.inf, np.nan)[: 4 if world.size == 1 else 2]):
            a, b = hard_operands("normal", dtype, 3, 3, 20)
            (b[-1, :1] if side % 2 else a[0, -1:]).view(a.real.dtype)[-1] = value  # in an imaginary part, if any
            d, is_emulated = multiply(value, a, b, finite=np.s_[1:])
            spoilt = np.indices(d.shape)[side % 2] == 0
            assert not is_emulated and (np.isfinite(d) != spoilt).all()
            if d.dtype.kind == "f":
                world.equal(d[spoilt], (a[:, -1:] * b[-1])[spoilt])


def test_alpha_beta_and_c(world, dtype):
    """C cancels the product, and alpha takes it to either end of the range."""
    info, turn = np.finfo(dtype), 0.6 - 0.8j if np.dtype(dtype).kind == "c" else -1
    scalars = (0.3 * turn, 0.7), (float(info.max) / 1024, turn), (float(info.smallest_normal) / 64, 1), (1.1, 0)
    cases = [(kind, *each) for kind in ("normal", "graded inversely 120") for each in scalars]
    if world.size > 1:
        cases = cases[::7]
    elif world.on_gpu:
        del cases[6]  # cuBLASLt may apply alpha to a factor, whose small values then underflow
    with planned(world, dtype, 3, 3, 20, has_c=True) as multiply:
        for kind, alpha, beta in cases:
            a, b = hard_operands(kind, dtype, 3, 3, 20)
            c = -alpha / beta * (a @ b) if beta else np.full((3, 3), np.nan, dtype)
            assert multiply((kind, alpha), a, b, c, alpha=alpha, beta=beta)[1] == (kind == "normal")
