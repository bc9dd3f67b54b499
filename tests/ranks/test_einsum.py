"""`einsum`, `plan_einsum` and `tensordot` against NumPy's, on exact data."""

import ml_dtypes
import numpy as np
import opt_einsum
import pytest
from support.contractions import random_einsum, random_values, scrambled
from support.forcing import force
from support.memory import to_host
from support.pieces import ALL_KINDS, pieces, random_layouts

import distgemm as dg

pytestmark = pytest.mark.mpi
EXACT = [dg.MatmulOptions(reproducible=True), dg.MatmulOptions(compute_type="emulated")]


@pytest.fixture
def few_ranks(world):
    if world.size > 3:
        pytest.skip("more ranks show nothing new")


def values(*shape, dtype="float64", seed=0):
    return random_values(np.random.default_rng([seed, *shape]), shape, dtype)


def placed(world, array, random):
    """The array where the back end computes, with its axes in a random order in memory."""
    if not world.on_gpu or random.random() < 0.2:
        return scrambled(random, array)
    order = random.permutation(array.ndim).tolist()
    return world.put(array.transpose(order).copy()).transpose(np.argsort(order).tolist())


def distributed(world, array, random, kinds=ALL_KINDS):
    """A plain array, or an Array in a random layout."""
    own = np.random.default_rng([random.integers(1 << 30), world.rank])
    if not array.ndim or random.random() < 0.15:
        return placed(world, array, own)
    layouts = random_layouts(random, array.shape, world.size, [k for k in kinds if k != "cyclic" or array.ndim > 1])
    local = pieces(array, layouts, random)[world.rank]
    local = np.empty((0,) * array.ndim, array.dtype) if local is None else local.astype(array.dtype)
    return dg.Array(placed(world, local, own), layouts[world.rank], array.shape)


def sharded(world, array, axis):
    return dg.Array(world.shard(array, axis), dg.Sharded(axis), array.shape)


def whole(result):
    return to_host(result.gather() if isinstance(result, dg.Array) else result)


def check_random_einsum(world, seed):
    random = np.random.default_rng([seed, world.size])
    subscripts, shapes = random_einsum(random, random.choice([1, 2, 2, 2, 3, 4]))
    dtypes = random.choice(["float64", "float64", "float32", "complex128"], len(shapes))
    arrays = [random_values(random, shape, str(dtype)) for shape, dtype in zip(shapes, dtypes)]
    options = EXACT[seed % 2] if seed % 5 == 0 else dg.MatmulOptions(blocking=seed % 3 > 0)
    kinds = [kind for kind in ALL_KINDS if kind != "partial" or not options.reproducible]
    operands, due = [distributed(world, each, random, kinds) for each in arrays], np.einsum(subscripts, *arrays)
    keywords = {"options": options, "alpha": random.choice([1, -2]).item()}
    due = np.asarray(due * keywords["alpha"])
    if random.random() < 0.5:
        old, beta = random_values(random, due.shape, due.dtype.name), random.choice([0, 3]).item()
        start = old if beta else np.full_like(old, np.nan)
        keywords |= {"out": distributed(world, start, random, kinds), "beta": beta}
        due = np.asarray(due + beta * old)
    if seed % 4:
        result = dg.einsum(subscripts, *operands, **keywords)
    else:
        with dg.plan_einsum(subscripts, *operands, **keywords) as plan:
            result = plan(*operands, out=keywords.get("out"))
    dg.synchronize()
    for each in (result, *([keywords["out"]] if "out" in keywords else [])):
        np.testing.assert_array_equal(whole(each), due, f"{seed}: {subscripts} of {shapes}", strict=True)


def test_random_subscripts_and_layouts(world):
    for seed in range({1: 60, 2: 20, 3: 8}.get(world.size, 2)):
        check_random_einsum(world, seed)


def test_new_sizes_come_from_a_template(world, few_ranks, monkeypatch):
    from distgemm.runtime import planner

    compiled, build = [], planner.build_problem
    monkeypatch.setattr(planner, "build_problem", lambda *given: compiled.append(given) or build(*given))
    for size in (2, 3, 5):
        a, b = values(2 * world.size, 3, size, 4), values(4, size + 1, 3)
        result = dg.einsum("aebf,fde->dab", sharded(world, a, 0), world.put(b), out_layout=dg.Sharded(1))
        world.equal(result.local, np.array_split(np.einsum("aebf,fde->dab", a, b), world.size, 1)[world.rank])
    assert len(compiled) == 1


def test_a_template_gives_the_bits_of_a_full_compilation(world):
    if world.size > 1:
        pytest.skip("plain arrays have templates on one rank only")
    for seed in range(20):
        random = np.random.default_rng(seed)
        subscripts, shapes = random_einsum(random, 1 + (seed % 4 > 0))
        larger = [world.put(random.normal(size=[n + 3 * (n > 1) for n in shape])) for shape in shapes]
        world.context._dispatcher.cache.clear()
        due = to_host(dg.einsum(subscripts, *larger))
        world.context._dispatcher.cache.clear()
        dg.einsum(subscripts, *(world.put(np.ones(shape)) for shape in shapes))
        np.testing.assert_array_equal(to_host(dg.einsum(subscripts, *larger)), due, subscripts, strict=True)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_large_operand_that_is_sharded_on_a_result_index_stays(world, axis):
    v, t = values(17, 16, 9, 8), values(9, 8, 3, 2)
    V, T = sharded(world, v, axis), sharded(world, t, 0)
    for out_layout in (None, dg.Replicated(), dg.Sharded(2))[: 3 if world.size < 8 else 1]:
        with dg.plan_einsum("abcd,cdij->abij", V, T, out_layout=out_layout) as plan:
            due = np.einsum("abcd,cdij->abij", v, t)
            world.equal(whole(plan(V, T)), due)
            assert plan.stats.split == {"batch": 1, "m": world.size, "n": 1, "k": 1}
            assert plan.stats.bytes_received <= 2 * t.nbytes + 2 * due.nbytes * (out_layout is not None)
            assert "abcd,cdij->abij" in plan.explain()


def test_the_output_may_be_an_operand(world, few_ranks):
    x, y = values(9, 9, 4), values(9, 9)
    X = sharded(world, x, 0)
    assert dg.einsum("abc,bd->dac", X, world.put(y), out=X, beta=-1) is X
    world.equal(whole(X), np.einsum("abc,bd->dac", x, y) - x)
    plain = world.put(y)
    world.equal(dg.einsum("ij->ji", plain, out=plain), y.T)


def test_the_trace_of_a_block_cyclic_matrix(world):
    a = values(13, 13)
    A = dg.distribute(world.put(a), dg.BlockCyclic((1, world.size), (3, 2)))
    world.equal(whole(dg.einsum("ii", A)), np.trace(a))
    world.equal(whole(dg.einsum("ii->i", A[2:9, 4:11])), np.diag(a[2:9, 4:11]))


@pytest.mark.parametrize(
    ("dtype", "result"),
    [
        ("float16", "float16"),
        (ml_dtypes.bfloat16, "bfloat16"),
        (ml_dtypes.float8_e4m3fn, "bfloat16"),
        ("int8", "int32"),
    ],
)
def test_narrow_types(world, dtype, result):
    if world.size > 2 or (world.on_gpu and dtype is ml_dtypes.float8_e4m3fn):
        pytest.skip("two ranks show it, and CuPy has no fp8")
    a, b = values(5, 3, 2, 4).clip(-2, 2), values(4, 6, 3).clip(-2, 2)
    for subscripts, arrays in (("aebf,fde->dab", (a, b)), ("aebf->fa", (a,)), ("aebf,gde->da", (a.clip(0, 1), b[:1]))):
        found = to_host(dg.einsum(subscripts, *(world.put(each, dtype) for each in arrays)))
        assert found.dtype == result
        world.equal(found, np.einsum(subscripts, *arrays))


def test_a_memory_limit_holds(world, few_ranks, limit_memory):
    a, b = values(12, 11, 13, 14), values(9, 14, 10, 11)
    limit_memory(100_000)
    A, B = sharded(world, a, 1), sharded(world, b, 0)
    with dg.plan_einsum("aebf,dfce->abcd", A, B) as plan:
        world.equal(whole(plan(A, B)), np.einsum("aebf,dfce->abcd", a, b, optimize=True))
        assert plan.stats.peak_workspace_bytes <= 100_000


def test_reproducible_bits_follow_neither_layouts_nor_strides(world):
    random = np.random.default_rng(0)
    a, b = random.normal(size=(5, 7, 4, 6)), random.normal(size=(6, 3, 7))
    rows, columns = a.transpose(0, 2, 1, 3).reshape(20, 42), b.transpose(2, 0, 1).reshape(42, 3)
    due = to_host(dg.matmul(world.put(rows), world.put(columns), options=EXACT[0])).reshape(5, 4, 3)
    found = dg.einsum("aebf,fde->abd", sharded(world, a, 1), sharded(world, b, 0), options=EXACT[0])
    world.equal(whole(found), due)


def test_tensordot_and_opt_einsum(world, few_ranks):
    a, b, c = values(3, 4, 5), values(4, 5, 2), values(2, 3, 6)
    for axes in (2, 0, ([2, 1], [1, 0]), (-1, 1)):
        world.equal(whole(dg.tensordot(sharded(world, a, 1), world.put(b), axes)), np.tensordot(a, b, axes))
    for first in (world.put(a), sharded(world, a, 0)):
        found = opt_einsum.contract("abc,bcd,def->fea", first, world.put(b), world.put(c), backend="distgemm")
        world.equal(whole(found), np.einsum("abc,bcd,def->fea", a, b, c))


def test_a_chain_keeps_the_precision_of_its_widest_operand(world, few_ranks):
    x = np.full((1, 1), 1 + 2.0**-20, np.float32)
    wide = np.ones((1, 50))
    found = dg.einsum("ab,bc,cd->ad", world.put(x), world.put(x), world.put(wide))
    world.equal(found, (1 + 2.0**-20) ** 2 * wide)


def test_bad_input_is_refused_on_every_rank(world, few_ranks):
    a, b, small = world.put(values(3, 4)), world.put(values(4, 5)), world.put(values(3, 3), np.int8)
    for words, subscripts, operands, keywords in [
        ("name 2 operand", "ij,jk", [a], {}),
        ("is not letters", "i1,jk", [a, b], {}),
        ("is not letters", "ij,jk->i->k", [a, b], {}),
        ("operand 1 has 2 axes", "ij,j", [a, b], {}),
        ("no operand has", "ij,jk->iz", [a, b], {}),
        ("more than once", "ij,jk->ii", [a, b], {}),
        ("needs '...' too", "...j,jk->k", [a, b], {}),
        ("must be equal or 1", "ij,ik", [a, b], {}),
        ("must be equal or 1", "ij,jk,kl", [a, b, b], {}),
        ("a diagonal needs", "ii", [a], {}),
        ("pass a string", None, [a], {}),
        ("operand 1", "ij,jk", [a, None], {}),
        ("pass `out`", "ij,jk", [a, b], {"beta": 1}),
        ("out: ", "ij,jk", [a, b], {"out": world.put(values(5, 3))}),
        ("out: it has 1 axes", "ij->", [a], {"out": world.put(values(1))}),
        ("an axis number", "ij,jk", [a, b], {"out_layout": dg.Sharded("m")}),
        ("0 axes", "ij->", [a], {"out_layout": dg.Sharded(0)}),
        ("pass a MatmulOptions", "ij,jk,lk", [a, b, b], {"options": {}}),
    ]:
        world.refuses(dg.ArgumentError, words, dg.einsum, subscripts, *operands, **keywords)
    for words, subscripts, operands, options in [
        ("transpose_a", "ij,jk", [a, b], {"transpose_a": True}),
        ("no bias", "ij,jk", [a, b], {"epilog": "bias"}),
        ("no meaning for complex", "ij", [world.put(values(2, 2), complex)], {"epilog": "relu"}),
        ("type_b", "ij", [a], {"type_b": "float32"}),
        ("in pairs", "ij,jk,lk", [a, b, b], {"type_a": "float32"}),
        ("integer operands", "ij,jk,kl", [small] * 3, {}),
    ]:
        world.refuses(dg.UnsupportedError, words, dg.einsum, subscripts, *operands, options=dg.MatmulOptions(**options))
    for axes in (3, -1, ([0], [0]), ([1, 1], [0, 0]), ([1], [0, 1]), "ab"):
        world.refuses(dg.ArgumentError, "axes", dg.tensordot, a, b, axes)
    world.equal(dg.einsum("ij,jk", a, b), to_host(a) @ to_host(b))


@pytest.mark.mpi(min_size=2)
def test_ranks_that_differ_are_told_so(world, few_ranks):
    a = world.put(values(4, 4))
    for usual, odd, words in [
        ("ij,jk->ik", "ij,jk->ki", "disagree on the subscripts"),
        ("ij,jk->ik", "ij,jk->iz", "no operand has"),
        ("ij,jk,kl->il", "ij,jk,kl->li", "disagree on the subscripts"),
        ("ij,jk,kl->il", "ij,jk->ik", "disagree on the subscripts"),
    ]:
        dg.einsum(usual, *[a] * (usual.count(",") + 1))
        subscripts = odd if world.is_last else usual
        world.refuses(dg.ArgumentError, words, dg.einsum, subscripts, *[a] * (subscripts.count(",") + 1))
    call = (lambda: dg.matmul(a, a)) if world.is_last else lambda: dg.einsum("ij,jk->ik", a, a)
    world.refuses(dg.ArgumentError, "disagree on the subscripts", call)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_the_kernel_for_a_short_k(world, monkeypatch, dtype):
    if world.size > 1:
        pytest.skip("it tests one rank's kernel")
    force(monkeypatch, "shallow")
    for subscripts, shapes, beta in (
        ("dega,gfbc->abcdef", [(9, 13, 17, 21), (17, 23, 7, 25)], 0),
        ("gade,gbcf->abcdef", [(31, 21, 9, 13), (31, 7, 25, 23)], 3),
    ):
        a, b = (values(*shape, dtype=dtype) for shape in shapes)
        old = values(21, 7, 25, 9, 13, 23, dtype=dtype)
        A, B, out = dg.Array(world.put(a), dg.Replicated()), world.put(b), world.put(old if beta else old * np.nan)
        with dg.plan_einsum(subscripts, A, B, out=out, alpha=2, beta=beta) as plan:
            world.equal(plan(A, B, out=out).local, 2 * np.einsum(subscripts, a, b, optimize=True) + beta * old)
            assert plan.stats.kernel == "shallow"
