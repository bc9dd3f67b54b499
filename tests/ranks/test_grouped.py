"""Grouped products in their three forms, against a loop over the products."""

from dataclasses import replace

import numpy as np
import pytest
from support.groups import GROUPED_TYPES, Stack
from support.memory import Embedded, poisoned, to_host
from support.scenarios import BF16, exact, integers

import distgemm as dg

pytestmark = pytest.mark.mpi
EXPERTS = {"a_layout": dg.Sharded(0), "b_layout": dg.Sharded(0)}


@pytest.fixture
def seeds(world, monkeypatch, limit_memory):
    """Seeds, of which some come with few products in tables, or with little memory."""

    def each(count):
        for seed in range(100 * world.size, 100 * world.size + (count if world.size < 4 else count // 3)):
            for name in "_LARGEST_IN_TABLE", "_LARGEST_ON_TENSOR_CORES":
                monkeypatch.setattr(f"distgemm.grouped.executable.{name}", (1 << 22, 1 << 22, 40, 300, 0)[seed % 5])
            limit_memory(None if seed % 7 > 1 else 16_000)
            yield seed

    return each


def test_random_descriptors(world, seeds):
    for seed in seeds(36):
        stack = Stack(seed)
        a, b, c = (world.put(np.repeat(buffer, 1 + seed % 2))[:: 1 + seed % 2] for buffer in stack.buffers.values())
        assert dg.gemm(stack.desc, a, b, c) is c
        np.testing.assert_array_equal(exact(to_host(c)), exact(stack.expected()), f"seed {seed}")


def test_blocks_of_several_tiles(world, seeds):
    for seed in seeds(12 if world.on_gpu else 3):
        stack = Stack(seed, extents=(0, 4, 24, 25, 32, 33, 70, 131), most=9)
        a, b, c = map(world.put, stack.buffers.values())
        np.testing.assert_array_equal(
            exact(to_host(dg.gemm(stack.desc, a, b, c))), exact(stack.expected()), f"seed {seed}"
        )


@pytest.mark.gpu
def test_without_tensor_cores(world, seeds, monkeypatch):
    monkeypatch.setattr("distgemm.grouped.kernels.cuda.has_fragments", lambda card: False)
    test_blocks_of_several_tiles(world, seeds)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("sharded", [{}, EXPERTS], ids=["replicated", "sharded"])
def test_experts_in_half_types(world, seed, sharded):
    """Aligned operands, which Hopper multiplies in one launch for each 184 groups."""
    dtype, (k, n), groups = (
        (BF16, np.float16)[seed % 2],
        ((72, 264), (200, 64), (64, 520))[seed % 3],
        200 if seed == 4 else 9,
    )
    w, own = (
        integers(np.random.default_rng(seed), (groups, k, n), 3, dtype),
        np.random.default_rng([seed, world.rank * bool(sharded)]),
    )
    sizes = own.choice([0, 1, 63, 65, 130], groups) * (1, 1, 1, 1, 1, 9)[seed] + (seed == 4)
    x, flips = integers(own, (sizes.sum(), k), 3, dtype), seed in (1, 2)
    stored = np.ascontiguousarray(w.swapaxes(1, 2) if flips else w)
    b = world.shard(stored, 0, dtype) if sharded else world.put(stored, dtype)
    options = dg.MatmulOptions(transpose_b=flips, type_d="float32" if seed in (2, 3) else None)
    d = dg.grouped_matmul(world.put(x, dtype), b, sizes, alpha=-2, options=options, **sharded)
    due = np.concatenate([-2.0 * rows @ weights for rows, weights in zip(np.split(x, sizes.cumsum()), w)])
    world.equal(d, exact(due.astype(to_host(d).dtype)))


def test_random_lists(world, seeds):
    for seed in seeds(12):
        random, (dtype, largest) = np.random.default_rng(seed), GROUPED_TYPES[seed % 6]
        shapes, flips = random.choice([0, 1, 2, 5, 18], (random.integers(1, 8), 3)), random.random(2) < 0.4
        a, b = ([integers(random, shape[cut], largest, dtype) for shape in shapes] for cut in ([0, 2], [2, 1]))
        stored = [x.T if flips[0] else x for x in a], [x.T.conj() if flips[1] else x for x in b]
        own = np.random.default_rng([seed, world.rank])
        left, right = ([Embedded(own, x.shape, dtype, x, world.on_gpu).array for x in each] for each in stored)
        outs = [Embedded(own, tuple(shape[:2]), dtype, None, world.on_gpu) for shape in shapes]
        options = dg.MatmulOptions(transpose_a=flips[0], conjugate_transpose_b=flips[1])
        given = [each.array for each in outs] if seed % 4 < 2 else None
        results = dg.grouped_matmul(left, right, alpha=-2, out=given, options=options)
        for x, y, d, out in zip(a, b, results, outs, strict=True):
            assert d.dtype == dtype and out.surroundings_are_untouched()
            world.equal(d, exact((-2 * np.einsum("ik,kj->ij", x, y)).astype(dtype)))


@pytest.mark.parametrize("sharded", ["", "a", "ab"])
def test_random_rows_in_groups(world, seeds, sharded):
    for seed in seeds(12 if sharded == "ab" else 6):
        random, (dtype, largest) = np.random.default_rng(seed), GROUPED_TYPES[seed % 6]
        groups, (k, n), flips = int(random.integers(1, 12)), random.choice([0, 1, 3, 7, 7, 18], 2), seed % 4 == 1
        w, cuts = (
            integers(random, (groups, k, n), largest, dtype),
            np.sort(random.integers(0, groups + 1, world.size - 1)),
        )
        own = np.random.default_rng([seed, world.rank * bool(sharded)])
        sizes = own.choice([0, 0, 1, 2, 19], groups) * (own.random() < 0.85)
        x = integers(own, (sizes.sum(), k), largest, dtype)
        held = np.split(w, cuts)[world.rank] if "b" in sharded else w
        a, b = (Embedded(own, y.shape, dtype, y, world.on_gpu) for y in (x, held.swapaxes(1, 2) if flips else held))
        out = Embedded(own, (len(x), n), dtype, None, world.on_gpu)
        keywords = {f"{role}_layout": dg.Sharded(0) for role in sharded} | {"out": out.array if seed % 3 else None}
        d = dg.grouped_matmul(a.array, b.array, sizes, options=dg.MatmulOptions(transpose_b=flips), **keywords)
        world.equal(d, exact(np.einsum("ik,ikj->ij", x, w.repeat(sizes, 0)).astype(dtype)))
        assert a.is_untouched() and b.is_untouched() and out.surroundings_are_untouched()


def test_a_block_with_more_products_than_fit_in_cache(world):
    a, b = np.random.default_rng(0).integers(-99, 99, (2, 3000, 4, 4)).astype(float)
    owners, c = np.arange(3000) % 7 // 5, np.arange(32.0).reshape(2, 4, 4)
    desc = dg.GroupedDesc(4, 4, 4, beta=2, c_offset=16 * owners)
    expected = [2 * c[i] + np.einsum("pik,pkj->ij", a[owners == i], b[owners == i]) for i in range(2)]
    world.equal(dg.gemm(desc, world.put(a), world.put(b), world.put(c)), expected)


def test_a_plan_takes_new_buffers_scalars_and_a_separate_d(world):
    stack = Stack(6, extents=(1, 2, 5))
    desc, size = replace(stack.desc, alpha=1, beta=0), max(map(len, stack.buffers.values()))
    with dg.plan_gemm(desc, *world.put(np.zeros((3, size)))) as plan:
        for seed, (stack.alpha, stack.beta) in enumerate([(1, 0), (2, -1), (0, 3), (2, -1)]):
            stack.buffers = dict(zip("abc", np.random.default_rng(seed).integers(-99, 99, (3, size)).astype(float)))
            a, b, c = map(world.put, stack.buffers.values())
            d = c.copy() if seed == 3 else None
            world.equal(plan(a, b, c, d, alpha=stack.alpha, beta=stack.beta), stack.expected())
        world.equal(c, stack.buffers["c"])
        assert plan.stats.kernel == "grouped" and bool(plan.stats.collectives) == (world.size > 1)
        assert f"{len(desc.m)} with a result" in plan.explain()


def test_outputs_that_overlap_inputs_get_the_result_of_reading_first(world):
    x = np.arange(27.0).reshape(3, 3, 3)
    rotated, desc = (x @ x)[[2, 0, 1]], dg.GroupedDesc(3, 3, 3, c_offset=[9, 18, 0])
    world.equal(dg.gemm(desc, buffer := world.put(x), buffer, buffer), rotated)
    matrices = list(buffer := world.put(x))
    dg.grouped_matmul(matrices, matrices, out=matrices[1:] + matrices[:1])
    world.equal(buffer, rotated)
    rows = world.put(x[0] + world.rank)
    dg.grouped_matmul(rows, world.shard(x, 0), [1, 1, 1], out=rows[::-1], **EXPERTS)
    world.equal(rows[::-1], np.einsum("ik,ikj->ij", x[0] + world.rank, x))


def test_narrow_types_are_summed_in_float32(world):
    a, b = world.put(np.ones(600), BF16), world.put(np.ones(600), BF16)
    desc = dg.GroupedDesc(1, 1, 1, c_offset=np.zeros(600, int))
    world.equal(dg.gemm(desc, a, b, world.put(poisoned((1,), BF16))), 600)
    wide = dg.MatmulOptions(type_d="float32")
    world.equal(dg.grouped_matmul([a[None, :257]], [b[:257, None]], options=wide)[0], 257)


def test_no_products_at_all(world):
    assert dg.grouped_matmul([], []) == []
    c = world.put(np.arange(3.0))
    world.equal(dg.gemm(dg.GroupedDesc([], [], [], beta=2), c[:0], c[:0], c), np.arange(3.0))


def test_a_memory_limit_is_kept_or_refused(world, limit_memory):
    a = np.random.default_rng(0).integers(-9, 9, (40, 30, 30)).astype(np.float16)
    x, c, desc = world.put(a), world.put(poisoned(a.shape, np.float16)), dg.GroupedDesc([30] * 40, 30, 30)
    limit_memory(40_000)
    with dg.plan_gemm(desc, x, x, c) as plan:
        world.equal(plan(x, x, c), exact(a) @ exact(a))
        assert plan.stats.peak_workspace_bytes <= 40_000
    world.refuses(dg.MemoryLimitError, "needs", dg.gemm, desc, x, x, x)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"a_offset": [0, -1, 0]}, "product 1: a_offset is -1"),
        ({"lda": [2, 2, 1]}, "product 2: lda is 1"),
        ({"b_offset": [0, 97, 0]}, "product 1: its block of b needs 101 elements"),
        ({"a_offset": [0, 0, 2**63 - 1]}, "product 2: its block of a ends beyond"),
        ({"c_offset": [0, 8, 3]}, "product 0 and product 2 partly overlap"),
        ({"c_offset": [0, 8, 8], "ldc": [2, 2, 3]}, "product 1 and product 2 partly overlap"),
    ],
)
def test_one_ranks_bad_descriptor_is_refused_on_all(world, fields, pattern):
    a, c = world.put(np.ones(100)), world.put(np.arange(100.0))
    desc = dg.GroupedDesc(**{"m": [2, 2, 2], "n": 2, "k": 2} | (fields if world.is_last else {}))
    world.refuses(dg.ArgumentError, pattern, dg.gemm, desc, a, a, c)
    world.equal(c, np.arange(100.0))


def test_bad_lists_sizes_and_options_are_refused_on_all(world):
    x, w, out = world.put(np.ones((3, 3))), world.put(np.ones((2, 3, 3))), world.put(np.ones((5, 3)))
    for pattern, b, keywords in [
        ("product 1 lacks one", [x], {}),
        ("product 1: k is 3 in a but 2 in b", [x, x[:2]], {}),
        ("product 1: b: it has shape", [x, x[0]], {}),
        ("product 1: b is .* float32", [x, x.astype("float32")], {}),
        ("product 0 and product 1 overlap", [x, x], {"out": [out[:3], out[2:]]}),
        ("product 1: out is 2 x 3", [x, x], {"out": [out[:3], out[3:]]}),
    ]:
        b, keywords = (b, keywords) if world.is_last else ([x, x], {})
        world.refuses(dg.ArgumentError, pattern, dg.grouped_matmul, [x, x], b, **keywords)
    world.refuses(dg.ArgumentError, "product 2 has no k", dg.GroupedDesc, [2, 2, 2], 2, [2, 2])
    world.refuses(dg.ArgumentError, "product 1: n is -1", dg.GroupedDesc, 2, [2, -1], 2)
    for pattern, sizes in [("sum to 4.*product 1", [2, 2]), ("product 0: its size", [-1, 4]), ("product 1 lacks", [3])]:
        keywords = {"sizes": sizes if world.is_last else [1, 2], **EXPERTS}
        world.refuses(dg.ArgumentError, pattern, dg.grouped_matmul, x, world.shard(to_host(w), 0), **keywords)
    for option in {"epilog": "relu"}, {"reproducible": True}, {"compute_type": "emulated"}, {"fill": "lower"}:
        options = dg.MatmulOptions(**option)
        world.refuses(dg.UnsupportedError, next(iter(option)), dg.grouped_matmul, [x], [x], options=options)
    world.refuses(dg.UnsupportedError, "Replicated", dg.grouped_matmul, x, w, [1, 2], a_layout=dg.Sharded(1))
    world.refuses(dg.UnsupportedError, "bias", dg.gemm, dg.GroupedDesc(3, 3, 3), x, x, out, bias=x[0])


def test_ranks_that_disagree_are_told_where(world):
    if world.size == 1:
        pytest.skip("needs several ranks")
    from mpi4py import MPI

    a, c, odd = world.put(np.ones(40)), world.put(np.ones(40)), int(world.is_last)
    desc = dg.GroupedDesc([2, 2], 2, 2, a_offset=[0, 20])
    world.refuses(dg.ArgumentError, "product 1: .* on k", dg.gemm, replace(desc, k=[2, 2 + odd]), a, a, c)
    world.refuses(dg.ArgumentError, "kind of call", dg.gemm, dg.GemmDesc(2, 2, 2) if odd else desc, a, a, c)
    world.refuses(dg.ArgumentError, "c is None", dg.gemm, replace(desc, beta=None), a, a, None if odd else a, c)
    a[10:20] = odd  # a gap
    world.equal(dg.gemm(desc, a, a, c)[:8], 2)
    a[22] = odd
    world.refuses(dg.ArgumentError, "a is Replicated", dg.gemm, desc, a, a, c)
    world.equal(dg.gemm(desc, a, a, c, comm=MPI.COMM_SELF)[6:8], 1 + odd)
