"""Arrays: their members and views against NumPy, products on them, and bad input."""

import itertools

import numpy as np
import pytest
from support.array_cases import check_product, check_views, make, whole_numbers
from support.memory import to_host

import distgemm as dg
from distgemm import ArgumentError
from distgemm.runtime.planner import Planner

pytestmark = pytest.mark.mpi


def rounds(world, count):
    """Fewer where ranks share cores."""
    return range(count // world.size)


def grid_of(world):
    rows = 2 if world.size % 2 == 0 else 1
    return dg.BlockCyclic((rows, world.size // rows), (3, 2))


def test_random_views(world):
    for seed in rounds(world, 24):
        check_views(world, np.random.default_rng([world.size, seed]))


def test_random_products_of_views(world):
    for seed in rounds(world, 24):
        check_product(world, np.random.default_rng([world.size, seed]))


def test_constructors(world):
    device, layout = "cuda" if world.on_gpu else "cpu", grid_of(world)
    a = dg.empty((7, 9), layout, dtype="complex64", order="F", device=device)
    assert (a.shape, a.ndim, a.dtype, a.layout) == ((7, 9), 2, np.complex64, layout) and a.local.flags.f_contiguous
    a.local[...] = world.put(10 * a.indices(0)[:, None] + a.indices(-1))
    a.local *= 2
    x = 2 * (10 * np.arange(7)[:, None] + np.arange(9))
    world.equal(a.gather(), x)
    assert a.T.T.layout == layout and a[3 * layout.grid[0] :].layout == layout
    world.equal(dg.zeros(5, dg.Sharded(0), dtype=np.int64, device=device).gather(), np.zeros(5))

    last = world.size - 1
    rows = dg.distribute(world.put(x, float) if world.is_last else None, dg.Sharded(0), root=last)
    world.equal(rows.local, np.array_split(x, world.size)[world.rank])
    assert (rows.gather(root=last) is None) != world.is_last
    rooted = dg.Array(world.put(x, np.float32) if world.is_last else None, dg.Root(last))
    assert (rooted.shape, rooted.dtype, rooted.local.shape) == (x.shape, np.float32, x.shape * world.is_last or (0, 0))
    world.equal(dg.redistribute(rooted, dst=dg.Sharded(1)).gather(), x)
    stripe = world.put(np.ones((world.rank, 2)))
    uneven = dg.Array(stripe, dg.Sharded(0))
    assert uneven.local is stripe and uneven.shape == (sum(range(world.size)), 2)


def test_members_and_views_do_not_communicate(world):
    team = world.context._dispatcher.team
    steps = team._steps
    a = dg.Array(dg.zeros((8, 8), grid_of(world)).local, grid_of(world), shape=(8, 8))
    assert a[1:, :5].H.mT[..., 2:].shape == (7, 3) and len(a.indices(0)) == len(a.local)
    with pytest.raises(ArgumentError, match=r"local.*gather"):
        np.asarray(a)
    for arithmetic in (lambda: a + a, lambda: np.ones((8, 8)) * a, lambda: list(a)):
        with pytest.raises(TypeError):
            arithmetic()
    assert team._steps == steps


def test_a_trailing_update_in_place(world):
    x = whole_numbers(np.random.default_rng(0), (11, 11), float)
    a = dg.distribute(world.put(x), grid_of(world))
    for i, j in (0, 2), (2, 7):
        trailing = a[j:, j:]
        assert dg.matmul(a[j:, i:j], a[i:j, j:], trailing, alpha=-1, out=trailing) is trailing
        x[j:, j:] -= x[j:, i:j] @ x[i:j, j:]
    world.equal(a.gather(), x)


def test_the_chosen_layout_moves_least(world):
    def received(a, b, **keywords):
        with dg.plan(a, b, **keywords) as plan:
            return plan.stats.bytes_received

    x = world.put(whole_numbers(np.random.default_rng(1), (120, 120), float))
    rows, whole = dg.distribute(x, dg.Sharded(0)), dg.distribute(x, dg.Replicated())
    assert received(rows[5:], whole) == received(whole, rows.T) == received(whole, whole) == 0
    assert (rows @ whole @ x).layout == (dg.Sharded(0) if world.size > 1 else dg.Replicated())
    assert (rows[:, :4].H @ rows[:, :6]).layout == dg.Replicated()
    assert dg.matmul(rows, whole, out_layout=dg.Replicated()).layout == dg.Replicated()
    if world.size < 8:
        cyclic = dg.distribute(x, grid_of(world))
        for a, b in (cyclic, cyclic), (rows.T, rows), (rows, rows.T):
            others = (received(a, b, out_layout=each) for each in (cyclic.layout, dg.Sharded(0), dg.Sharded(1)))
            assert received(a, b) <= min(others)


def test_new_slices_need_no_compilation(world, monkeypatch):
    x = whole_numbers(np.random.default_rng(2), (64, 40), float)
    layouts = [dg.Sharded(0)]
    if world.size == 1:
        layouts += dg.BlockCyclic((1, 1), (3, 2)), dg.Box(x.shape, (0, 0), x.shape), dg.Root(0), dg.Sharded(1, [40])
    for layout in layouts:
        v = dg.distribute(world.put(x), layout)
        with monkeypatch.context() as patch:
            for j in 2, 3, 5:
                first = j * (world.size == 1)
                s = v[first:, :j].H @ v[first:, j : 2 * j]
                w = v[first:, :j] @ s
                world.equal(w.local, (x[first:, :j] @ x[first:, :j].T @ x[first:, j : 2 * j])[w.indices(0)])
                assert w.shape == (64 - first, j) and (v[first:, :j] @ world.put(np.ones(j))).shape == (64 - first,)
                patch.setattr(Planner, "compile", None)


def test_plain_shards_beside_an_array(world):
    w = dg.distribute(world.put(np.eye(3)), dg.Replicated())
    for extra in 2, 3:
        product = dg.matmul(world.put(np.ones((world.rank + extra, 3))), w, a_layout=dg.Sharded("m"))
        assert product.shape == (sum(range(world.size)) + extra * world.size, 3)
        world.equal(product.gather(), np.ones(product.shape))


def test_vectors(world):
    random, shapes = np.random.default_rng(3), [(4,), (4, 4), (2, 4, 4)]
    for left, right in itertools.product(shapes, shapes):
        if 1 in (len(left), len(right)):
            a, b = whole_numbers(random, left, float), whole_numbers(random, right, float)
            plain = dg.matmul(world.put(a), world.put(b), world.put(a @ b), beta=2)
            assert plain.shape == (a @ b).shape
            world.equal(plain, 3 * a @ b)


def test_the_bias_and_the_scales_in_any_layout(world):
    random = np.random.default_rng(4)
    a, b, bias, rows, columns = (whole_numbers(random, shape, float) for shape in [(5, 4), (4, 6), (6,), (5,), (6,)])
    keywords = {"bias": bias, "a_scale": rows, "b_scale": columns, "d_scale": np.array([2.0])}
    keywords = {name: make(world, random, value) for name, value in keywords.items()}
    left, expected = make(world, random, a), 2 * (rows[:, None] * (a @ b) * columns + bias)
    world.equal(dg.matmul(left, world.put(b), **keywords).gather(), expected)
    with dg.plan(left, world.put(b), **keywords) as plan:
        world.equal(plan(left, world.put(b), **keywords).gather(), expected)


def test_a_plan_keeps_the_layout_that_it_chose(world):
    x = whole_numbers(np.random.default_rng(5), (9, 9), float)
    a = dg.distribute(world.put(x), grid_of(world))
    with dg.plan(a, a) as plan:
        first = plan(a, a)
        world.equal(plan(a.local, a.local), to_host(first.local))
        assert plan(a, a, first, beta=2, out=first) is first
        world.equal(first.gather(), 3 * x @ x)
        world.refuses(ArgumentError, "the plan's b_layout.*contradicts", plan, a, a.to(dg.Partial()))


@pytest.mark.parametrize("everyone", [True, False], ids=["all ranks", "one rank"])
def test_bad_input_raises_on_every_rank(world, everyone):
    from mpi4py import MPI

    x = world.put(np.ones((6, 6)))
    a, alone = dg.distribute(x, dg.Sharded(0)), dg.Array(x, dg.Replicated(), comm=MPI.COMM_SELF)
    cases = {
        "step 1": lambda: a[::2],
        "only slices": lambda: a[0],
        "must be integers": lambda: a[0.5:],
        "3 slices": lambda: a[:, :, :],
        "different communicators": lambda: alone @ a,
        "Arrays and the call": lambda: dg.matmul(a, a, comm=MPI.COMM_SELF),
        "a_layout is Replicated.*contradicts": lambda: dg.matmul(a, a, a_layout=dg.Replicated()),
        "b_layout is Sharded.*contradicts": lambda: dg.matmul(a, a, b_layout=dg.Sharded("n")),
        "out_layout.*contradicts": lambda: dg.matmul(a, a, out=a, out_layout=dg.Root()),
        "src.*contradicts": lambda: dg.redistribute(a, dg.Sharded(1), dg.Replicated()),
        "is due": lambda: dg.Array(x, dg.Sharded(0), shape=(6, 7)),
        "order is": lambda: dg.empty((2, 2), dg.Replicated(), order="K"),
        "device is": lambda: dg.empty((2, 2), dg.Replicated(), device="gpu"),
        "at least 0": lambda: dg.zeros((-1, 2), dg.Replicated()),
        "pass a layout": lambda: a.to("rows"),
        "Array already": lambda: dg.distribute(a, dg.Replicated()),
    }
    for pattern, wrong in cases.items():
        world.refuses(ArgumentError, pattern, wrong if everyone or world.is_last else lambda: a @ a)
    world.refuses(dg.MemoryLimitError, "no memory for a piece", dg.zeros, (2**40, 2**40), grid_of(world))
    if world.size > 1:
        world.refuses(ArgumentError, "disagree on the layout", lambda: a[: 5 + world.is_last] @ x)
    world.equal((a @ a).gather(), np.full((6, 6), 6))
