"""One suite for every product kernel, each forced in turn. On the CPU it tests folding and packing."""

import numpy as np
import pytest
from support.forcing import force
from support.memory import Embedded, poisoned, to_host
from support.scenarios import BF16, exact, integers

import distgemm as dg
from distgemm.backends.cuda.kernels.operands import has_fragments

pytestmark = pytest.mark.mpi
TYPES = (np.float32, np.float64, np.complex64, np.complex128, np.float16, BF16)


@pytest.fixture(autouse=True)
def one_rank(world):
    if world.size > 1:
        pytest.skip("kernels are local")


def random_product(world, seed, dtype, extents, batch, plain=False):
    """Runs a product in awkward memory, checks it, and returns its plan's figures."""
    random, (m, n, k) = np.random.default_rng(seed), extents
    shared = random.choice(["a", "b", "", "", ""])
    a, b = (
        integers(random, (1 if x == shared else batch, *shape), 5, dtype) for x, shape in zip("ab", ((m, k), (k, n)))
    )
    c = integers(random, (batch, m, n), 5, dtype)
    scalars = [(1, 0), (2, 0), (1, 1), (-1 + 2j, 2 - 1j) if np.dtype(dtype).kind == "c" else (-2, 3)]
    alpha, beta = scalars[0 if plain else random.integers(4)]
    due, options, stored = alpha * (a @ b) + beta * c, {}, {}
    for x, matrix in zip("ab", (a, b)):
        op = random.choice(list("NTC"))
        stored[x] = matrix if op == "N" else matrix.swapaxes(1, 2).conj() if op == "C" else matrix.swapaxes(1, 2)
        options |= {f"transpose_{x}": op == "T", f"conjugate_transpose_{x}": op == "C"}
    arrays = {x: Embedded(random, v.shape, dtype, v, world.on_gpu) for x, v in (stored | {"c": c}).items()}
    out = arrays["c"] if beta and random.random() < 0.5 else Embedded(random, c.shape, dtype, None, world.on_gpu)
    given = {x: each.array for x, each in arrays.items()} | {"out": out.array}
    with dg.plan(**given, alpha=alpha, beta=beta, options=dg.MatmulOptions(**options)) as plan:
        plan(**given)
    np.testing.assert_array_equal(exact(out.values()), exact(due.astype(dtype)))
    assert out.surroundings_are_untouched() and all(each is out or each.is_untouched() for each in arrays.values())
    return plan.stats


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("kernel", ["small", "cublaslt", "realigned"])
def test_small_matrices(world, monkeypatch, kernel, seed):
    if kernel != "cublaslt" and not world.on_gpu:
        pytest.skip("needs a GPU")
    force(monkeypatch, kernel)
    random = np.random.default_rng([seed, 1])
    extents = random.choice([1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 31, 32], 3).tolist()
    stats = random_product(world, seed, TYPES[seed % 6], extents, int(random.choice([2, 37, 523])))
    assert stats.kernel == ("numpy" if not world.on_gpu else "small" if kernel == "small" else "cublaslt")


@pytest.mark.parametrize("seed", range(12))
def test_many_thin_matrices(world, seed):
    extents = [(61, 69, 1), (1, 44, 20), (3, 2, 300), (200, 5, 7)][seed % 4]
    random_product(world, seed, TYPES[seed % 6], extents, 301)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("kernel", ["deep", "cublaslt"])
def test_a_long_k(world, monkeypatch, kernel, seed):
    if kernel == "deep" and (not world.on_gpu or world.context._dispatcher.engine._card.version != (9, 0)):
        pytest.skip("needs a Hopper GPU")
    force(monkeypatch, kernel)
    random = np.random.default_rng([seed, 2])
    extents = *random.choice([1, 9, 33, 40, 70, 80], 2).tolist(), int(random.choice([300, 1027, 2048]))
    stats = random_product(world, seed, TYPES[2 + seed % 2], extents, int(random.choice([1, 3])))
    assert kernel != "deep" or stats.kernel == "deep"


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_the_last_part_of_a_long_k_is_packed(world, monkeypatch, dtype):
    force(monkeypatch, "deep")
    v, w = (integers(np.random.default_rng(width), (width, 40_037), 3, dtype) for width in (25, 31))
    arrays = {"a": world.put(v, dtype).T, "b": world.put(w, dtype).T, "out": world.put(poisoned((25, 31), dtype))}
    with dg.plan(**arrays, options=dg.MatmulOptions(conjugate_transpose_a=True)) as plan:
        world.equal(plan(**arrays), v.conj() @ w.T)


@pytest.mark.gpu
@pytest.mark.parametrize(("limit", "kernel"), [(1 << 11, "deep"), (1 << 30, "cublaslt")])
def test_a_slow_kernel_that_needs_less_packing_spares_a_refusal(world, limit_memory, limit, kernel):
    if not world.context._dispatcher.engine.machine.card.is_hopper:
        pytest.skip("needs a Hopper GPU")
    limit_memory(limit)
    dtype, k = np.complex128, 130_003
    v, w = (integers(np.random.default_rng(shape), shape, 3, dtype) for shape in ((47, k), (k, 49)))
    arrays = {"a": world.put(v, dtype).T, "b": world.put(w, dtype), "out": world.put(poisoned((47, 49), dtype))}
    with dg.plan(**arrays, options=dg.MatmulOptions(conjugate_transpose_a=True, max_workspace_bytes=0)) as plan:
        world.equal(plan(**arrays), v.conj() @ w)
    assert plan.stats.kernel == kernel


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(32))
@pytest.mark.parametrize("kernel", ["mid", "skinny", "tall"])
def test_mid_size_and_thin_matrices(world, monkeypatch, kernel, seed):
    if not has_fragments(world.context._dispatcher.engine.machine.card):
        pytest.skip("needs float64 tensor cores")
    force(monkeypatch, kernel)
    random = np.random.default_rng([seed, 3])
    width, other = (1, 2, 3, 5, 11, 16, 23, 64)[seed // 4], int(random.choice([1, 2, 4, 7, 13]))
    extents = {
        "mid": random.choice([1, 7, 33, 48, 49, 64, 65, 96, 97, 131], 3).tolist(),
        "skinny": [
            *random.permutation([width, other if seed % 3 else width + 3]).tolist(),
            (5, 1024, 20_011)[seed % 3],
        ],
        "tall": [*random.permutation([(512, 2049, 300)[seed % 3], width]).tolist(), other],
    }[kernel]
    assert random_product(world, seed, TYPES[seed % 4], extents, 1 + 4 * (kernel == "mid")).kernel == kernel


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TYPES[:4])
@pytest.mark.parametrize(("m", "n"), [(1, 1), (3, 2), (7, 8), (9, 11), (16, 13), (31, 5), (27, 19), (45, 9)])
def test_overlaps_of_rows_without_gaps(world, monkeypatch, m, n, dtype):
    """Such rows are copied in longer runs, which may start anywhere and must stop at the last row."""
    if not has_fragments(world.context._dispatcher.engine.machine.card):
        pytest.skip("needs float64 tensor cores")
    force(monkeypatch, "skinny")
    random, k = np.random.default_rng(m), 5003
    v, w = (integers(random, (k, width), 5, dtype) for width in (m, n))
    for before in (0, 1):
        x, y = (world.put(np.pad(z, ((before, 2), (0, 0)), constant_values=np.nan), dtype)[before:-2] for z in (v, w))
        out, options = world.put(poisoned((m, n), dtype)), dg.MatmulOptions(conjugate_transpose_a=True)
        with dg.plan(x, y, out=out, options=options) as plan:
            world.equal(plan(x, y, out=out), v.conj().T @ w)
            assert plan.stats.kernel == "skinny"


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k", "order"), [(5, 16, 16, "C"), (1040, 272, 400, "F"), (4500, 528, 1296, "C")])
def test_large_int8_on_warpgroups(world, monkeypatch, m, n, k, order):
    if world.context._dispatcher.engine.machine.card.version != (9, 0):
        pytest.skip("needs a Hopper GPU")
    force(monkeypatch, "wgmma")
    a, b = (np.random.default_rng(rows).integers(-128, 128, (rows, k)).astype(np.int8) for rows in (m, n))
    out = world.put(np.full((m, n) if order == "C" else (n, m), 7, np.int32))
    arrays = {"a": world.put(a), "b": world.put(b).T, "out": out if order == "C" else out.T}
    with dg.plan(**arrays) as plan:
        world.equal(plan(**arrays), a.astype(float) @ b.T.astype(float))
        assert plan.stats.kernel == "wgmma"


@pytest.mark.parametrize("dtype", [np.float16, BF16])
@pytest.mark.parametrize("k", [65536, 100_008])
def test_a_small_result_of_a_very_long_k(world, dtype, k):
    a, b = np.random.default_rng(k).integers(-1, 2, (2, 128, k)).astype(dtype)
    c = world.put(np.ones((128, 128)), dtype)
    d = dg.matmul(world.put(a), world.put(b), c, alpha=2, beta=-3, out=c, options=dg.MatmulOptions(transpose_b=True))
    world.equal(d, exact((2 * exact(a) @ exact(b).T - 3).astype(dtype)))


@pytest.mark.parametrize("shape", [(1, 64), (64, 1), (16, 4), (8, 8), (64, 64), (3, 1024), (512, 512)])
@pytest.mark.parametrize("k", [8, 4096])
def test_nothing_is_rounded_before_the_bias(world, shape, k):
    a, b = np.zeros((shape[0], k), np.float16), np.zeros((k, shape[1]), np.float16)
    a[:, :2], b[:2] = (2048, 1), 1
    bias, relu = world.put(np.full(shape[1], -2048), np.float16), dg.MatmulOptions(epilog="relu")
    world.equal(dg.matmul(world.put(a), world.put(b), bias=bias, options=relu), 1)
    world.equal(dg.matmul(world.put(a), world.put(b), world.put(np.full(shape, -2048), np.float16)), 1)


@pytest.mark.parametrize("interleaved", [True, False])
def test_a_batch_with_a_shared_operand_becomes_one_product(world, interleaved):
    m, n, k, batch = 10, 4, 300, 9
    random = np.random.default_rng(0)
    a, b = integers(random, (m, k), 99, complex), integers(random, (batch, n, k), 99, complex)
    places = {"ldc": batch * n, "c_stride": n} if interleaved else {}
    desc, c = (
        dg.GemmDesc(m, n, k, trans_b="T", a_stride=0, batch_count=batch, **places),
        world.put(poisoned([batch * m * n], complex)),
    )
    with dg.plan_gemm(desc, world.put(a), world.put(b), c) as plan:
        d = to_host(plan(world.put(a), world.put(b), c))
        assert f"1 x ({m} x {batch * n} x {k})" in plan.explain()
    world.equal(d.reshape(m, batch, n).swapaxes(0, 1) if interleaved else d.reshape(batch, m, n), a @ b.swapaxes(1, 2))


@pytest.mark.parametrize("dtype", [np.float32, np.complex128, pytest.param(BF16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("order", ["row", "col"])
def test_a_thin_factor_is_packed_so_that_its_batch_folds(world, order, dtype):
    thin, wide, k, batch = 3, 1096, 40, 701
    random = np.random.default_rng(0)
    own, shared, c = (integers(random, each, 2, dtype) for each in ((batch, k, thin), (k, wide), (batch, thin, wide)))
    fields = {"alpha": 2, "beta": -1, "batch_count": batch, "order": order}
    if order == "row":
        desc, factors = dg.GemmDesc(thin, wide, k, trans_a="C", b_stride=0, **fields), (own, shared)
    else:
        desc, factors = dg.GemmDesc(wide, thin, k, trans_b="C", a_stride=0, **fields), (shared, own)
    buffers = [world.put(each, dtype) for each in (*factors, c)]
    with dg.plan_gemm(desc, *buffers) as plan:
        world.equal(plan(*buffers), 2 * own.conj().swapaxes(1, 2) @ shared - c)
        assert "1 x ({} x {} x {})".format(*(batch * thin, wide)[:: 1 if order == "row" else -1], k) in plan.explain()


@pytest.mark.parametrize("seed", range(8))
def test_many_complex_matrix_vector_products(world, seed):
    random_product(world, seed, np.complex64, ((90, 1, 70), (1, 50, 40))[seed % 2], 11)


@pytest.mark.parametrize("seed", range(8))
def test_a_long_complex_matrix_vector_product(world, seed):
    random_product(world, seed, np.complex64, ((9, 1, 2500), (1, 1, 40_000), (1, 11, 40_000))[seed % 3], 1)


def test_a_repeated_call_notices_every_change(world):
    values = np.random.default_rng(0).integers(-99, 99, (3, 8, 8)).astype(float)
    x, y, d = map(world.put, values)
    with dg.plan(x, y, out=d) as plan:
        for _ in range(2):
            world.equal(plan(x, y, out=d), values[0] @ values[1])
            world.equal(plan(x.T, y, out=d), values[0].T @ values[1])
            world.equal(plan(y, x, out=d, alpha=2), 2 * values[1] @ values[0])
            world.equal(plan(x, y, x, out=d, beta=-1, a_scale=3), 3 * values[0] @ values[1] - values[0])
            assert plan(x, y) is not plan(x, y)
            overwritten = x.copy()
            world.equal(plan(overwritten, y, out=overwritten), values[0] @ values[1])
            world.equal(plan(x, y, d, out=d, beta=0), values[0] @ values[1])
            world.equal(plan(x, y, d, out=d, alpha=3), 4 * values[0] @ values[1])


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize(
    ("batch", "m", "n", "k"), [(1, 1024, 1024, 1024), (40, 106, 602, 16), (5, 941, 247, 7), (1, 40, 512, 4096)]
)
def test_a_tiny_imaginary_part_keeps_its_digits(world, dtype, batch, m, n, k):
    """Three real products in place of four would lose it."""
    a, b = np.full((batch, m, k), 1 + 2.0**-60 * 1j, dtype), np.full((batch, k, n), 3, dtype)
    world.equal(dg.matmul(world.put(a), world.put(b)), 3 * k * (1 + 2.0**-60 * 1j))


@pytest.mark.parametrize(("batch", "extent"), [(999, 3), (1, 70), (1, 71)])
def test_float32_subnormals_are_kept(world, batch, extent):
    tiny = np.float32(2.0**-140)
    a, b = (world.put(np.full((batch, extent, extent), value), np.float32) for value in (tiny, 1))
    world.equal(dg.matmul(a, b), extent * tiny)
    world.equal(dg.matmul(a, b, a, beta=2, options=dg.MatmulOptions(type_d="float64")), (extent + 2) * tiny)


def test_a_bias_that_repeats_one_value(world):
    memory = world.put([5, *[np.nan] * 400], np.float32)
    a, b = world.put(np.ones((1, 256)), np.float32), world.put(np.ones((200, 256, 1)), np.float32)
    world.equal(dg.matmul(a, b, bias=memory[:1]), 261)  # the batch folds into n, but the bias does not grow
    world.equal(dg.matmul(a, b[..., 0].T, bias=np.broadcast_to(memory[:1], 200)), 261)
