"""Seeded random products against NumPy on exact data."""

import numpy as np
import pytest
from support.memory import Embedded, poisoned, to_host
from support.pieces import piece, pieces, random_layouts, random_split
from support.scenarios import BF16, VARIANTS, Scenario, exact, integers, use_small_blocks

import distgemm as dg

pytestmark = pytest.mark.mpi


def run(world, scenario):
    keywords, embedded = scenario.arguments(world.rank, gpu_share=0.7 * world.on_gpu)
    result = dg.matmul(**keywords)
    outcomes = world.gather(
        (to_host(result), scenario.kept_other_bytes(embedded), result is keywords.get("out", result))
    )
    results, kept, returns_out = zip(*outcomes)
    scenario.check(results)
    assert all(kept) and all(returns_out), scenario


@pytest.mark.parametrize("seed", range(30))
def test_layouts_types_and_splits(world, seed):
    run(world, Scenario(seed, world.size))


@pytest.mark.parametrize("seed", range(100, 116))
def test_step_counts_and_overlap(world, force_steps, seed):
    random = np.random.default_rng(seed)
    force_steps(random.choice([1, 1, 2, 3], 4).tolist(), overlap=seed % 4 > 0)
    run(world, Scenario(seed, world.size))


@pytest.mark.parametrize("seed", range(200, 216))
def test_emulation(world, force_steps, seed):
    if seed % 2:
        force_steps(np.random.default_rng(seed).choice([1, 1, 2, 3], 4).tolist(), overlap=seed % 4 > 1)
    run(world, Scenario(seed, world.size, emulated=True))


@pytest.mark.parametrize("seed", range(300, 304))
@pytest.mark.parametrize("variant", VARIANTS)
def test_triangles_gram_products_and_block_scales(world, force_steps, monkeypatch, variant, seed):
    use_small_blocks(monkeypatch)
    random = np.random.default_rng([seed, len(variant)])
    if seed % 2:
        force_steps(random.choice([1, 1, 2, 3], 4).tolist(), overlap=seed % 4 > 1)
    run(world, Scenario(int(random.integers(1 << 30)), world.size, **VARIANTS[variant]))


def index_loop(desc, a, b, c, d):
    """The descriptor's meaning, element by element."""

    def at(buffer, offset, stride, ld, batch, row, column, op="N"):
        row, column = (row, column) if op == "N" else (column, row)
        value = buffer[offset + batch * stride + (row * ld + column if desc.order == "row" else column * ld + row)]
        return np.conj(value) if op == "C" else value

    result, places = d.copy(), np.arange(len(d))
    for batch, i, j in np.ndindex(desc.batch_count, desc.m, desc.n):
        total = sum(
            at(a, desc.a_offset, desc.a_stride, desc.lda, batch, i, p, desc.trans_a)
            * at(b, desc.b_offset, desc.b_stride, desc.ldb, batch, p, j, desc.trans_b)
            for p in range(desc.k)
        )
        addend = desc.beta * at(c, desc.c_offset, desc.c_stride, desc.ldc, batch, i, j) if desc.beta else 0
        result[at(places, desc.d_offset, desc.d_stride, desc.ldd, batch, i, j)] = desc.alpha * total + addend
    return result


@pytest.mark.parametrize("seed", range(18))
def test_descriptors(world, seed):
    random = np.random.default_rng([seed, world.size])
    dtype = (np.float64, np.complex128, np.float32, np.complex64, np.float16, BF16)[seed % 6]
    (m, n, k), batch = random.choice([1, 2, 3, 5, 7], 3).tolist(), int(random.integers(1, 5))
    order, (trans_a, trans_b) = random.choice(["row", "col"]), random.choice(list("NTC"), 2)
    shapes = {
        "a": (m, k) if trans_a == "N" else (k, m),
        "b": (k, n) if trans_b == "N" else (n, k),
        "c": (m, n),
        "d": (m, n),
    }
    fields, buffers = {}, {}
    for x, (rows, columns) in shapes.items():
        slow, fast = (rows, columns) if order == "row" else (columns, rows)
        ld, offset = fast + int(random.integers(4)), int(random.integers(6))
        stride = ld * slow + int(random.integers(4))
        if random.random() < 0.25:
            ld, stride = (ld, 0) if x in "ab" else (ld * batch, ld)  # shared, or interleaved
        fields |= {f"ld{x}": ld, f"{x}_offset": offset, f"{x}_stride": stride}
        buffers[x] = integers(random, offset + (batch - 1) * stride + (slow - 1) * ld + fast, 9, dtype)
    in_place = random.random() < 0.5
    if in_place:
        fields |= {"ldd": fields["ldc"], "d_offset": fields["c_offset"], "d_stride": fields["c_stride"]}
        buffers["d"] = buffers["c"]
    scalars = [1, 0, 1 + 2j, -3 + 1j] if np.dtype(dtype).kind == "c" else [1, 0, 2, -3]
    fields |= {"alpha": scalars[random.choice([0, 2, 3])], "beta": scalars[random.integers(4)]}
    desc = dg.GemmDesc(m, n, k, trans_a=trans_a, trans_b=trans_b, batch_count=batch, order=order, **fields)

    a, b, c, d = (world.put(buffers[x], dtype) for x in "abcd")
    result = dg.gemm(desc, a, b, c, None if in_place else d, split=random_split(random, world.size))
    assert result is (c if in_place else d)
    world.equal(result, exact(index_loop(desc, *buffers.values()).astype(dtype)))
    for x, array in zip("ab" if in_place else "abc", (a, b, c)):
        world.equal(array, buffers[x])


@pytest.mark.parametrize("seed", range(6))
def test_descriptors_of_distributed_pieces(world, seed):
    random = np.random.default_rng([seed, world.size, 7])
    order, trans_a = random.choice(["row", "col"]), random.choice(list("NT"))
    a, b, c = (integers(random, (2, *shape), 999, float) for shape in ((7, 9), (9, 8), (7, 8)))
    expected, fields, buffers, layouts = a @ b - c, {}, {}, {}
    for x, array in zip("abc", (a.swapaxes(1, 2) if trans_a == "T" else a, b, c)):
        everyone = random_layouts(random, array.shape, world.size, ("root", "uneven", "cyclic", "box"))
        layouts[x], mine = everyone[world.rank], piece(array, everyone[world.rank], world.rank, world.size)
        if mine is not None:
            stored = mine if order == "row" else mine.swapaxes(1, 2)
            padded = np.full((*stored.shape[:2], stored.shape[2] + world.rank + 1), np.nan)
            padded[..., : stored.shape[2]] = stored
            fields[f"ld{x}"], buffers[x] = padded.shape[2], world.put(padded)
    desc = dg.GemmDesc(7, 8, 9, beta=-1, trans_a=trans_a, batch_count=2, order=order, **fields)
    result = dg.gemm(
        desc, *map(buffers.get, "abc"), a_layout=layouts["a"], b_layout=layouts["b"], out_layout=layouts["c"]
    )
    due = piece(expected, layouts["c"], world.rank, world.size)
    assert (result is None) == (due is None)
    if due is not None:
        world.equal(result[..., : -world.rank - 1], due if order == "row" else due.swapaxes(1, 2))
        assert np.isnan(to_host(result)[..., -world.rank - 1 :]).all()


@pytest.mark.parametrize("seed", range(16))
def test_redistribute(world, limit_memory, seed):
    random = np.random.default_rng([seed, world.size, 3])
    shape = ((13, 11), (3, 8, 9), (31, 29))[seed % 3]
    source, target = (random_layouts(random, shape, world.size) for _ in range(2))
    is_sum = isinstance(source[0], dg.Partial) or isinstance(target[0], dg.Partial)
    dtype = (np.float32, np.complex128, BF16, np.int32 if is_sum else np.int64)[seed % 4]
    whole = integers(random, shape, 99, dtype)
    mine = pieces(whole, source, random)[world.rank]
    if seed % 5 == 2:
        limit_memory(12000)
    on_device = world.on_gpu and seed % 3 > 0
    x = (
        None
        if mine is None
        else Embedded(np.random.default_rng([seed, world.rank]), mine.shape, dtype, mine, on_device).array
    )
    results = world.gather(to_host(dg.redistribute(x, source[world.rank], target[world.rank])))
    assert {each.dtype for each in results if each is not None} == {np.dtype(dtype)}
    if isinstance(target[0], dg.Partial):
        return world.equal(sum(map(exact, results)), whole)
    for result, due in zip(results, pieces(whole, target)):
        assert result is None if due is None else np.array_equal(exact(result), due)


def test_blocks_that_share_no_short_period(world):
    whole = np.arange(401 * 397, dtype=np.float32).reshape(401, 397)
    source = dg.BlockCyclic((world.size, 1), (7, 5))
    target = dg.BlockCyclic((world.size // 2 or 1, min(2, world.size)), (11, 13))
    moved = dg.redistribute(world.put(piece(whole, source, world.rank, world.size)), source, target)
    world.equal(moved, piece(whole, target, world.rank, world.size))


def test_a_large_product_of_random_reals(world):
    a, b = np.random.default_rng(1).standard_normal((2, 515, 515))
    out = world.put(poisoned(a.shape, float))
    dg.matmul(world.shard(a, 1), world.shard(b, 0), out=out, a_layout=dg.Sharded("k"), b_layout=dg.Sharded("k"))
    np.testing.assert_allclose(to_host(out), a @ b, atol=1e-11, rtol=0)
    assert len(set(world.gather(to_host(out).tobytes()))) == 1
