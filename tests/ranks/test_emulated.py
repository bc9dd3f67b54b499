"""compute_type="emulated" against exact arithmetic."""

import numpy as np
import pytest
from support.exact import correctly_rounded, worst_error
from support.hard_inputs import hard_operands, normal
from support.memory import poisoned, to_host
from support.scenarios import integers

import distgemm as dg

pytestmark = pytest.mark.mpi
BLAS_TYPES = np.float32, np.float64, np.complex64, np.complex128
EMULATED, REPRODUCIBLE = dg.MatmulOptions(compute_type="emulated"), dg.MatmulOptions(reproducible=True)
ORDINARY = "normal", "positive", "range 0.5", "range 1", "scaled lines", "cancelling", "near overflow", "zero lines"
HARD = "range 2", "range 4", "scaled terms", "subnormal", "sparse"
ON_K = {"a_layout": dg.Sharded("k"), "b_layout": dg.Sharded("k")}


def product(world, a, b, options=EMULATED, **keywords):
    """From stripes of k, so that the guard's sums cross ranks. Returns the result and the kernel."""
    arrays = world.shard(a, -1), world.shard(b, -2)
    out = world.put(poisoned((*a.shape[:-1], b.shape[-1]), np.result_type(a, b)))
    with dg.plan(*arrays, out=out, options=options, **ON_K, **keywords) as plan:
        return to_host(plan(*arrays, out=out)), plan.stats.kernel


def cases(world, every_case):
    """One rank takes all cases, and several take a few: there it is the guard's agreement that is at stake."""
    return every_case if world.size == 1 else every_case[world.size % 7 :: 7]


@pytest.mark.parametrize("dtype", BLAS_TYPES)
def test_the_bound_of_reproducible_products_on_every_kind_of_data(world, dtype):
    for kind, k in cases(world, [(kind, k) for kind in ORDINARY + HARD for k in (3, 301)]):
        a, b = hard_operands(kind, dtype, 4, 3, k, seed=k)
        d, kernel = product(world, a, b, REPRODUCIBLE)
        assert kernel == "emulated" and (world.rank or worst_error(d, a, b) <= 1), (kind, k)


@pytest.mark.parametrize("dtype", BLAS_TYPES)
def test_both_options_give_the_same_bits_for_normal_data(world, dtype):
    a, b = hard_operands("normal", dtype, 4, 3, 301)
    assert product(world, a, b, split="k")[0].tobytes() == product(world, a, b, REPRODUCIBLE)[0].tobytes()


@pytest.mark.parametrize(("dtype", "step"), [(np.complex64, 2.0**-40), (np.complex128, 2.0**-70)])
def test_a_tiny_imaginary_part_is_kept(world, dtype, step):
    """The complex-step derivative of x², with a real factor too. Reproducible products have always rounded it away."""
    x = np.array([[3, 5]], dtype) + 1j * step
    for factor, expected in ((x.T, 34 + 16j * step), (x.real.T, 34 + 8j * step)):
        d, kernel = product(world, x, factor)
        assert (d.item(), kernel) == (expected, "emulated")
    world.equal(product(world, x, x.T, REPRODUCIBLE)[0], 34)


@pytest.mark.parametrize("dtype", BLAS_TYPES)
@pytest.mark.parametrize("options", [EMULATED, REPRODUCIBLE], ids=["emulated", "reproducible"])
def test_small_values_beside_large_ones(world, dtype, options):
    d, _ = product(world, np.array([[1, 2.0**-80]], dtype), np.array([[2.0**-80], [1]], dtype), options)
    world.equal(d, 2.0**-79)


@pytest.mark.parametrize("dtype", BLAS_TYPES)
def test_normal_data_errs_no_more_than_a_native_product(world, dtype):
    random = np.random.default_rng(5)
    a, b = normal(random, (24, 1024), dtype), normal(random, (1024, 20), dtype)
    exact = a.astype(np.clongdouble) @ b
    (emulated, kernel), (native, _) = product(world, a, b), product(world, a, b, dg.MatmulOptions(), split="m")
    assert kernel == "emulated"
    assert np.linalg.norm(emulated - exact) <= np.linalg.norm(native - exact)


def test_sums_of_residues_beyond_int32(world):
    """Equal terms have equal residues, whose sums do not cancel. The last row is normal data."""
    k = 2**18 + 3
    a = np.float32([np.full(k, 1.2345678), np.full(k, -0.7654321), normal(np.random.default_rng(0), k, np.float32)])
    d, kernel = product(world, a, a.T, split="m")
    exact = a.astype(np.longdouble) @ a.T
    assert kernel == "emulated" and (abs(d - exact) <= 2.0**-23 * (abs(a).astype(float) @ abs(a.T))).all()


def test_data_that_needs_no_rounding_is_rounded_once(world):
    a, b = hard_operands("sparse", np.float64, 9, 8, 57)
    a[0, :3], b[:3, 0], a[0, 3:] = (1, 2.0**-53, 2.0**-200), 1, 0  # just above a tie
    a[1, :3], a[1, 3:] = (-1, -(2.0**-53), 0), 0  # a tie
    d, _ = product(world, a, b, REPRODUCIBLE, split="k")
    assert (d[0, 0], d[1, 0]) == (1 + 2.0**-52, -1)
    world.equal(d, correctly_rounded(a, b))


def test_one_plan_follows_its_data(world):
    a, b = hard_operands("normal", np.float64, 5, 4, 300)
    spoilt, wide = a.copy(), hard_operands("scaled terms", np.float64, 5, 4, 300)[0] * (np.arange(300) % 3 == 0)
    spoilt[1, -1] = np.inf
    with dg.plan(world.shard(a, 1), world.shard(b, 0), options=EMULATED, **ON_K) as plan:
        for x, emulates in ((a, True), (spoilt, False), (a.round(), True), (wide, False), (a, True)):
            d = to_host(plan(world.shard(x, 1), world.shard(b, 0)))
            assert (plan.stats.kernel == "emulated") == emulates == ("the guard chose a native" not in plan.explain())
            np.testing.assert_allclose(d, x @ b, rtol=1e-11)
        assert "a native product would be faster" in plan.explain()


@pytest.mark.parametrize("limit", [150_000, 1 << 20])
def test_tiles_fit_the_memory_limit(world, limit_memory, limit):
    a, b = hard_operands("normal", np.float32, 83, 70, 150)
    unlimited, _ = product(world, a, b)
    limit_memory(limit)
    arrays = np.array_split(a, world.size, 1)[world.rank], world.shard(b, 0)  # A stays on the host
    with dg.plan(*arrays, options=EMULATED, **ON_K) as plan:
        assert to_host(plan(*arrays)).tobytes() == unlimited.tobytes()
        assert plan.stats.peak_workspace_bytes <= limit


def test_a_limit_below_the_norms_is_refused(world, limit_memory):
    limit_memory(40_000)
    a, b = world.put(np.ones((9000, 2))), world.put(np.ones((2, 2)))
    world.refuses(dg.MemoryLimitError, "raise memory_limit", dg.matmul, a, b, options=EMULATED)


def test_the_guard_sees_operands_as_they_are_rounded(world):
    a, b = hard_operands("normal", np.float64, 5, 4, 40)
    options = dg.MatmulOptions(compute_type="emulated", type_a="float32", type_b="float32")
    d = dg.matmul(world.put(a), world.put(b), options=options)
    assert to_host(d).tobytes() == product(world, a.astype(np.float32), b.astype(np.float32))[0].tobytes()


@pytest.mark.gpu
@pytest.mark.parametrize(("limit", "uploads"), [(None, 1), (1 << 20, 3)])
def test_host_operands_are_uploaded_once_where_there_is_room(world, monkeypatch, limit_memory, limit, uploads):
    from distgemm.backends.cuda.staging import HostLink

    a, b = hard_operands("normal", np.complex64, 23, 19, 150)
    due, _ = product(world, a, b, split="k")
    limit_memory(limit)
    copies, bind = [], HostLink.bind
    monkeypatch.setattr(HostLink, "bind", lambda link, copy, queue: copies.append(copy) or bind(link, copy, queue))
    x, y = np.array_split(a.conj().T, world.size)[world.rank], np.array_split(b, world.size)[world.rank]
    options = dg.MatmulOptions(compute_type="emulated", conjugate_transpose_a=True)
    with dg.plan(x, y, options=options, split="k", **ON_K) as plan:
        assert plan(x, y).tobytes() == due.tobytes()
    assert sum(each.dest.nbytes for each in copies if each.source.on_host) == uploads * (x.nbytes + y.nbytes)


def test_copies_of_factors_that_start_alike_make_no_gram_product(world, monkeypatch):
    """In the native product that the NaN asks for. The copies are sums of addends, or uploads."""
    monkeypatch.setattr("distgemm.compiler.legalize.triangles._heights", lambda stairs: [64])
    monkeypatch.setattr("distgemm.compiler.legalize.triangles._WORTHWHILE", np.inf)
    both = integers(np.random.default_rng(0), (140 * world.size, 260), 9, complex)
    both[0, 0] = np.nan
    v, w = both[:, :130], both[:, ::2]
    world.equal(dg.matmul(v.T, w, options=EMULATED)[1:, 1:], (v.T @ w)[1:, 1:])

    adjoint = dg.MatmulOptions(compute_type="emulated", conjugate_transpose_a=True)
    addends = {"a_layout": dg.Partial(), "b_layout": dg.Partial(), "split": "k"}
    due = world.size * v.conj().T @ (v + (world.size - 1) * w)
    world.equal(dg.matmul(v, w if world.rank else v, options=adjoint, **addends)[1:, 1:], due[1:, 1:])
