"""Large blocking products on a GPU are emulated without being asked, and are safe for someone who does not know it."""

import numpy as np
import pytest
from support.forcing import emulate_everything
from support.memory import poisoned, to_host
from support.scenarios import integers

import distgemm as dg

pytestmark = [pytest.mark.mpi, pytest.mark.gpu]
SIDE = 4608  # at which complex64 is emulated on Hopper


@pytest.fixture
def large(world):
    if world.size > 1 or world.context._dispatcher.engine.machine.card.version != (9, 0):
        pytest.skip("needs one rank with a Hopper GPU")
    import cupy

    a, b = cupy.random.default_rng(0).standard_normal((2, SIDE, 2 * SIDE), np.float32).view(np.complex64)
    return a, b, cupy.empty_like(a)


def test_the_default_is_emulated_and_errs_less(large):
    a, b, d = large
    due = a[:9].astype(complex) @ b.astype(complex)
    errors = {}
    for options in {}, {"compute_type": "32f"}, {"blocking": False}:
        with dg.plan(a, b, out=d, options=dg.MatmulOptions(**options)) as plan:
            errors[plan.stats.kernel] = float(abs(plan(a, b, out=d)[:9] - due).max())
            assert plan.stats.kernel == ("cublaslt" if options else "emulated")
            assert ("no emulation" if options else "1 product(s) ran as emulated") in plan.explain()
    assert errors["emulated"] < errors["cublaslt"] / 2


def test_a_fallback_has_the_native_bits_and_changes_no_later_call(large):
    a, b, d = large
    first, spoilt = dg.matmul(a, b), a.copy()
    spoilt[7, 5] = np.nan
    with dg.plan(a, b, out=d) as plan:
        native = dg.matmul(spoilt, b, options=dg.MatmulOptions(compute_type="32f"))
        assert to_host(plan(spoilt, b, out=d)).tobytes() == to_host(native).tobytes()
        assert plan.stats.kernel == "cublaslt" and "the guard found NaN or infinity" in plan.explain()
        assert bool((plan(a, b, out=d) == first).all()) and plan.stats.kernel == "emulated"
    with dg.Context() as context:
        dg.matmul(a[:9], b, comm=context)  # leaves a template
        assert bool((dg.matmul(a, b, comm=context) == first).all())


def test_the_variable_turns_it_off(large, monkeypatch):
    monkeypatch.setenv("DISTGEMM_EMULATION", "off")
    with dg.Context() as context, dg.plan(*large[:2], comm=context) as plan:
        assert plan.stats.kernel == "cublaslt"


def test_no_memory_is_kept_or_insisted_on(large, monkeypatch):
    from distgemm.backends.cuda import driver

    a, b, d = large
    native = dg.matmul(a, b, options=dg.MatmulOptions(compute_type="32f"))
    for limit, kernel in (None, "emulated"), (400 << 20, "emulated"), (1 << 20, "cublaslt"):
        with dg.Context(memory_limit=limit) as context, dg.plan(a, b, out=d, comm=context) as plan:
            assert float(abs(plan(a, b, out=d.fill(np.nan) or d) - native).max()) < 0.01
            assert plan.stats.kernel == kernel and plan.stats.peak_workspace_bytes <= (limit or 1 << 32)
            engine = context._dispatcher.engine
            assert engine._borrowed is None and engine.workspace_bytes <= engine.default_kernel_workspace
    with dg.plan(a, b, out=d) as plan:
        allocate = driver._try_malloc
        monkeypatch.setattr(driver, "_try_malloc", lambda nbytes: allocate(nbytes if nbytes < 1 << 27 else 1 << 50))
        assert bool((plan(a, b, out=d) == native).all()) and "too little memory" in plan.explain()


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("steps", [(1, 1, 1, 1), (1, 2, 1, 3)])
@pytest.mark.parametrize("on_host", [False, True])
def test_each_tile_of_each_rank_has_its_own_guard(world, monkeypatch, force_steps, dtype, steps, on_host):
    """Only one tile has a NaN, so emulated and native sums meet."""
    emulate_everything(monkeypatch, reduces=dtype is np.float32)
    force_steps(steps, overlap=steps[1] > 1)
    random, k = np.random.default_rng(0), 260 * world.size
    a, b, c = (integers(random, shape, 50, dtype) * 1.0 for shape in ((2, 300, k), (k, 45), (2, 300, 45)))
    a[1, 299, -1] = np.nan
    put = (lambda x, dtype: x.astype(dtype)) if on_host else world.put
    x, y = (put(np.array_split(each, world.size, axis)[world.rank], dtype) for each, axis in ((a, 2), (b, 0)))
    out, layouts = put(poisoned(c.shape, dtype), dtype), {"a_layout": dg.Sharded("k"), "b_layout": dg.Sharded("k")}
    with dg.plan(x, y, put(c, dtype), alpha=2, beta=-1, out=out, split="k", **layouts) as plan:
        d = to_host(plan(x, y, put(c, dtype), out=out))
        said = "".join(world.gather(plan.explain()))
    assert "ran as cublaslt" in said and ("ran as emulated" in said) == (world.size > 1 or steps[1] > 1)
    assert np.isnan(d[1, 299]).all()
    world.equal(d.reshape(600, -1)[:-1], (2 * a @ b - c).reshape(600, -1)[:-1])


@pytest.mark.parametrize(
    ("dtype", "op", "order", "k", "limit", "scalars"),
    [
        (np.float32, "T", "C", 300, None, {}),
        (np.float64, "T", "F", 2100, 6 << 20, {"alpha": -2}),  # which splits k
        (np.complex64, "C", "C", 2100, 8 << 20, {}),
        (np.complex64, "T", "C", 300, None, {"alpha": 2j}),
        (np.complex128, "C", "F", 300, None, {}),
        (np.complex128, "C", "C", 300, None, {"alpha": 2j, "beta": 3}),
    ],
)
@pytest.mark.parametrize("batch", [1, 2])
def test_a_gram_product_is_encoded_once_and_halved(large, monkeypatch, batch, dtype, op, order, k, limit, scalars):
    import cupy

    from distgemm.emulation.gram import GramTiling

    emulate_everything(monkeypatch, reduces=True)
    tiles, operations = [], GramTiling.operations
    monkeypatch.setattr(GramTiling, "operations", lambda self: tiles.append(self.tile) or operations(self))
    random, n = np.random.default_rng(0), 3 * 64 + 21
    v, c = integers(random, (batch, k, n), 40, dtype), integers(random, (batch, n, n), 40, dtype)
    due = scalars.get("alpha", 1) * (v.conj() if op == "C" else v).swapaxes(1, 2) @ v + scalars.get("beta", 0) * c
    last = 1 if order == "C" else 2
    x, addend, out = (
        cupy.asarray(each.swapaxes(1, last), dtype, order="C").swapaxes(1, last)
        for each in (v, c, poisoned(c.shape, dtype))
    )
    addend = addend if "beta" in scalars else None
    flags = {"conjugate_transpose_a" if op == "C" else "transpose_a": True, "max_workspace_bytes": 1 << 20}
    with dg.Context(memory_limit=limit) as context:
        plan = dg.plan(x, x, addend, out=out, options=dg.MatmulOptions(**flags), comm=context, **scalars)
        np.testing.assert_array_equal(to_host(plan(x, x, addend, out=out)), due)
        assert plan.stats.kernel == "emulated" and tiles[0][-3:-1] == (64, 64) and (tiles[0][-1] < k) == bool(limit)
        x[-1, 0, 5], due[-1, 5], due[-1, :, 5] = np.nan, np.nan, np.nan
        np.testing.assert_array_equal(to_host(plan(x, x, addend, out=out)), due)
        assert plan.stats.kernel == "cublaslt"


def test_a_large_gram_product_errs_less_and_falls_back_to_the_native_half(large):
    a, _, d = large
    adjoint, native = (dg.MatmulOptions(conjugate_transpose_a=True, compute_type=each) for each in (None, "32f"))
    due = a[:, ::500].astype(complex).conj().T @ a.astype(complex)
    with dg.plan(a, a, out=d, options=adjoint) as plan:
        errors = [float(abs(each[::500] - due).max()) for each in (plan(a, a, out=d), dg.matmul(a, a, options=native))]
        assert plan.stats.kernel == "emulated" and errors[0] < errors[1] / 2 and bool((d == d.conj().T).all())
        a[7, 5] = np.inf
        assert to_host(plan(a, a, out=d)).tobytes() == to_host(dg.matmul(a, a, options=native)).tobytes()
