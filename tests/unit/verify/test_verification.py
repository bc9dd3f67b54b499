"""The command line's check passes right results and fails wrong ones."""

import ml_dtypes
import numpy as np
import pytest
from support.file_jobs import run
from support.scenarios import BF16

import distgemm as dg
from distgemm.comm.team import Team
from distgemm.compiler.dry_run import distribution_of, imagined_calls
from distgemm.problem.call import ScalarKinds, Settings
from distgemm.problem.elements import element_type
from distgemm.problem.product import build_problem
from distgemm.verify import verify
from distgemm.verify.freivalds import sampled_columns
from distgemm.verify.projection import Shard


def verdict(a, b, d, **options):
    settings, arrays = Settings(options=dg.MatmulOptions(**options)), {"a": a, "b": b}
    shapes = {role: (array.shape, element_type(array.dtype)) for role, array in arrays.items()}
    problem = build_problem(imagined_calls(shapes, settings, ScalarKinds(), 1, False), False)
    pieces = {role: Shard(array, distribution_of(role, array.shape, settings, 1)) for role, array in arrays.items()}
    return verify(Team(None, 1), problem, pieces, Shard(d[None], problem.d.distribution), {})


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.complex64, BF16])
def test_one_wrong_entry_fails(dtype):
    a, b = np.random.default_rng(0).standard_normal((2, 200, 200)).astype(dtype)
    d = (a.astype(complex) @ b.astype(complex) if dtype is np.complex64 else a.astype(float) @ b.astype(float)).astype(
        dtype
    )
    assert verdict(a, b, d).failure is None and 0 < verdict(a, b, d).error < element_type(dtype).roundoff * 30
    d[17, 101] += 20
    assert "times what rounding explains" in verdict(a, b, d).failure


@pytest.mark.parametrize("epilog", ["default", "relu"])
def test_nan_fails(epilog):
    a, d = np.ones((50, 50)), np.full((50, 50), 50.0)
    assert verdict(a, a, d, epilog=epilog).failure is None
    d[3, 4] = np.nan
    assert "NaN" in verdict(a, a, d, epilog=epilog).failure


def test_an_integer_result_must_be_exact():
    a = np.random.default_rng(0).integers(-128, 128, (64, 64)).astype(np.int8)
    d = a.astype(np.int32) @ a
    assert verdict(a, a, d) == (0, None)
    d[0, 0] += 1
    assert verdict(a, a, d).failure


@pytest.mark.parametrize(
    ("dtype", "k", "options"), [(np.float32, 400_000, {}), (np.float16, 1024, {"compute_type": "16f"})]
)
def test_a_long_sum_does_not_excuse_a_blank_result(dtype, k, options):
    a = np.random.default_rng(0).standard_normal((2, 8, k)).astype(dtype)
    assert verdict(a[0], a[1].T, np.zeros((8, 8), dtype), **options).failure


def test_wrapped_and_subnormal_results_pass():
    a = np.full((2, 200_000), 127, np.int8)
    assert verdict(a, a.T, a.astype(np.int32) @ a.T).failure is None
    assert verdict(a, a.T, a.astype(np.int32) @ a.T + 1).failure
    tiny = np.random.default_rng(0).standard_normal((40, 5)) * 1e-156
    assert verdict(tiny, tiny.T, tiny @ tiny.T).failure is None


@pytest.mark.parametrize(("flag", "due"), [("--c", 39_999 - 2**31), ("--epilog relu --bias", 0)])
def test_an_addend_may_make_the_result_wrap(tmp_path, monkeypatch, flag, due):
    monkeypatch.chdir(tmp_path)
    np.savez("x", a=np.full((4, 4), 100, np.int8), addend=np.full(4, 2**31 - 1, np.int32))
    assert run(f"x.npz:a x.npz:a {flag} x.npz:addend -o D.npy --verify")["error"] == 0
    assert (np.load("D.npy") == due).all()


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize("epilog", ["default", "gelu"])
def test_an_fp8_result_may_not_be_off_by_a_factor(dtype, epilog):
    a, b = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
    d = a @ b
    if epilog == "gelu":
        d *= (1 + np.tanh(np.sqrt(2 / np.pi) * (d + 0.044715 * d**3))) / 2
    failures = [
        verdict(a, b, (factor * d).astype(dtype), type_d=dtype, epilog=epilog).failure for factor in (1, 0.7, 1.4)
    ]
    assert list(map(bool, failures)) == [False, True, True]


def test_each_ranks_share_has_a_sampled_column():
    for n in (1, 5, 7, 64, 65, 1000):
        for ranks in range(1, 65):
            columns = sampled_columns(n, ranks)
            assert len(columns) >= min(n, 5) and {0, n - 1} <= set(columns)
            assert all(np.isin(share, columns).any() for share in np.array_split(range(n), min(n, ranks)))
