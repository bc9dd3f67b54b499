"""Programs whose shapes change from call to call."""

import hashlib

import numpy as np
import pytest
from support.memory import to_host
from support.sized_calls import Kind

import distgemm as dg
from distgemm.runtime.plan_cache import SLOTS

pytestmark = pytest.mark.mpi
STRIPES = {"a_layout": dg.Sharded("k"), "b_layout": dg.Sharded("k")}


@pytest.fixture
def full_compilations(world, monkeypatch):
    """A list that grows with each call that takes all of the compiler's passes."""
    planner, calls = type(world.context._dispatcher.planner), []
    compile_ = planner.compile
    monkeypatch.setattr(planner, "compile", lambda *arguments: (calls.append(None), compile_(*arguments))[1])
    world.context._dispatcher.cache.clear()
    return calls


@pytest.mark.parametrize("on_host", ["", *(pytest.param(each, marks=pytest.mark.gpu) for each in ("b", "a b c out"))])
@pytest.mark.parametrize("seed", range(12))
def test_one_kind_of_call_in_several_sizes(world, seed, on_host):
    kind = Kind(seed, world.size)
    for size_seed in range(3):
        keywords, due = kind.arguments(size_seed, world.rank)
        arrays = {id(x): world.put(x) if world.on_gpu else x for x in keywords.values() if isinstance(x, np.ndarray)}
        arrays |= {id(keywords[role]): keywords[role] for role in on_host.split() if role in keywords}
        world.equal(dg.matmul(**{name: arrays.get(id(value), value) for name, value in keywords.items()}), due)


@pytest.mark.parametrize("on_host", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_growing_basis_is_compiled_once(world, full_compilations, on_host):
    v = np.random.default_rng(0).integers(-9, 10, (50 * world.size + 3, 24)).astype(float)
    mine, options = world.shard(v, 0), dg.MatmulOptions(transpose_a=True)
    block = to_host(mine[:, 20:]) if on_host else mine[:, 20:]
    for width in range(4, 21, 4):
        world.equal(dg.matmul(mine[:, :width], block, options=options, **STRIPES), v[:, :width].T @ v[:, 20:])
    assert len(full_compilations) == 1


def test_a_past_shortage_of_memory_does_not_shape_a_large_product(world, full_compilations, monkeypatch):
    from mpi4py import MPI

    x = np.random.default_rng(0).integers(-9, 10, (300, 300)).astype(float)
    with dg.Context(MPI.COMM_SELF) as context:
        with monkeypatch.context() as short:
            short.setattr("distgemm.runtime.planner.free_limit", lambda *figures: 8 << 20)
            dg.matmul(world.put(x[:4, :5]), world.put(x[:5, :6]), comm=context)
        for side, count in (7, 1), (300, 2), (299, 2):
            a = x[:side, :side].copy()
            world.equal(dg.matmul(world.put(a), world.put(a), comm=context), a @ a)
            assert len(full_compilations) == count


def test_the_updates_of_a_factorisation(world, full_compilations):
    from mpi4py import MPI

    due = np.random.default_rng(0).integers(-1, 2, (19, 19)).astype(float)
    a = world.put(due)
    for i in range(0, 16, 4):
        j = i + 4
        dg.matmul(a[j:, i:j], a[i:j, j:], a[j:, j:], alpha=-1, out=a[j:, j:], comm=MPI.COMM_SELF)
        due[j:, j:] -= due[j:, i:j] @ due[i:j, j:]
    world.equal(a, due)
    assert len(full_compilations) <= 1


def test_a_block_that_comes_to_overlap_the_output(world):
    from mpi4py import MPI

    due = np.random.default_rng(0).integers(-2, 3, (12, 12)).astype(float)
    a = world.put(due)
    for column in range(7):
        dg.matmul(a[6:, column : column + 3], a[:3, 6:], out=a[6:, 6:], comm=MPI.COMM_SELF)
        due[6:, 6:] = due[6:, column : column + 3] @ due[:3, 6:]
        world.equal(a, due)


def test_wrong_shapes_after_a_right_one(world):
    ones = lambda *shape: world.put(np.ones(shape))  # noqa: E731
    world.equal(dg.matmul(ones(3, 9), ones(9, 4), out=ones(3, 4), **STRIPES), 9 * world.size)
    for pattern, a, b, out in (
        ("k is", (3, 9 + world.is_last), (9, 4), (3, 4)),
        ("passed shape", (3, 9), (9, 4), (3, 4 + world.is_last)),
        *[("passed shape", (3 + world.is_last, 9), (9, 4), (3 + world.is_last, 4))] * (world.size > 1),
    ):
        kept = ones(*out)
        world.refuses(dg.ArgumentError, pattern, dg.matmul, ones(*a), ones(*b), out=kept, **STRIPES)
        world.equal(kept, 1)
    k = 9 + 5 * world.is_last
    world.equal(dg.matmul(ones(3, k), ones(k, 4), out=ones(3, 4), **STRIPES), 9 * world.size + 5)


@pytest.mark.parametrize(("shape", "dtype"), [((37, 301, 29), np.float32), ((300, 5, 7, 6), np.complex128)])
def test_bits_do_not_depend_on_earlier_calls(world, shape, dtype):
    def digest(*extents):
        *batch, m, k, n = extents
        random = np.random.default_rng(world.rank)
        a, b = (
            world.put(random.normal(size=(*batch, *each)) * (1 + 1j if "complex" in str(dtype) else 1), dtype)
            for each in ((m, k), (k, n))
        )
        return hashlib.sha256(to_host(dg.matmul(a, b, alpha=0.3, **STRIPES)).tobytes()).hexdigest()

    cache = world.context._dispatcher.cache
    cache.clear()
    first = digest(*shape)
    assert digest(*shape) == first
    cache.clear()
    digest(*(extent + 1 for extent in shape))
    assert digest(*shape) == first  # from the other size's template
    for more in range(SLOTS + 1 if world.size < 3 else 0):
        digest(*shape[:-2], shape[-2] + 1 + more % 9, shape[-1] + more // 9)
    assert digest(*shape) == first  # after eviction


@pytest.mark.parametrize("local", [1, 3])
def test_a_repeated_operand_spans_the_batch_of_all_ranks(world, local):
    layouts = {"a_layout": dg.Sharded("batch"), "out_layout": dg.Sharded("batch")}
    for n in (5, 9):
        b, c = np.broadcast_to(np.ones((4, n)), (local * world.size, 4, n)), np.ones((local, n, n))
        assert dg.matmul(np.ones((local, n, 4)), b, **layouts).shape == c.shape
        world.equal(dg.matmul(np.ones((local, n, 4)), b, c, out=c, **layouts), 5)
    if world.size > 1 and local > 1:
        world.refuses(dg.ArgumentError, "batch axes", dg.matmul, np.ones((local, n, 4)), b[:local], **layouts)


def test_a_refused_scalar_leaves_no_trace(world):
    a = world.put(np.ones((2, 2), np.float32))
    for wrong in ({"alpha": 5, "d_scale": 1j}, {"alpha": 1j, "d_scale": 7}):
        world.equal(dg.matmul(a, a, alpha=2, d_scale=3), 12)
        world.refuses(dg.ArgumentError, "real", dg.matmul, a, a, **wrong)
    world.equal(dg.matmul(a, a, alpha=2, d_scale=3), 12)


def test_a_repeated_call_without_a_plan_notices_every_change(world):
    """On one rank such calls are known by a quick key, which goes with the executable when that is evicted."""
    values = np.random.default_rng(0).integers(-99, 99, (2, 80, 80)).astype(float)
    (x, y), flipped = map(world.put, values), dg.MatmulOptions(transpose_a=True)
    for size in (8, *range(9, 80 if world.size == 1 else 10), 8):
        (a, b), p, q = values[:, :size, :size], x[:size, :size], y[:size, :size]
        for _ in range(3):
            world.equal(dg.matmul(p, q), a @ b)
            if size == 8:
                world.equal(dg.matmul(p, q, options=flipped), a.T @ b)
                world.equal(dg.matmul(q, p, alpha=3), 3 * b @ a)
                world.equal(dg.matmul(p.T, q), a.T @ b)
    cache = world.context._dispatcher.cache
    assert {each.executable for each in cache.by_quick_key.values()} <= {
        each for _, each in cache._executables.values()
    }
    assert bool(cache.by_quick_key) == (world.size == 1)
