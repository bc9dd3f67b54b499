"""Triangles, Gram products and block scales at their real block sizes, and what each refuses."""

import numpy as np
import pytest
from support.memory import poisoned, to_host
from support.scenarios import BF16, E4M3, exact, integers

import distgemm as dg

pytestmark = pytest.mark.mpi
RANDOM = np.random.default_rng


def test_a_cholesky_update_leaves_the_other_triangle_of_a_distributed_array(world):
    whole = integers(RANDOM(0), (301, 301), 99, complex)
    matrix = dg.distribute(world.put(whole), dg.BlockCyclic((world.size, 1), (24, 40)))
    panel, rest = matrix[37:, :37], matrix[37:, 37:]
    dg.matmul(panel, panel.H, rest, alpha=-1, out=rest, options=dg.MatmulOptions(fill="lower"))
    whole[37:, 37:] -= np.tril(whole[37:, :37] @ whole[37:, :37].conj().T)
    world.equal(matrix.gather(), whole)


@pytest.mark.parametrize("order", ["row", "col"])
def test_a_descriptors_triangle_is_the_matrixs_in_either_order(world, order):
    a, b = integers(RANDOM(1), (2, 5, 5), 99, float)
    flat_a, flat_b, c = (world.put(x.ravel("C" if order == "row" else "F")) for x in (a, b, np.full((5, 5), 0.5)))
    dg.gemm(dg.GemmDesc(5, 5, 5, order=order), flat_a, flat_b, c, options=dg.MatmulOptions(fill="UPPER"))
    world.equal(c, np.where(np.tri(5).T, a @ b, 0.5).ravel("C" if order == "row" else "F"))


def test_a_reproducible_triangle_has_the_bits_of_the_whole(world):
    a, b = (world.put(each) for each in RANDOM(2).standard_normal((2, 40, 40)))
    lower, full = (dg.matmul(a, b, options=dg.MatmulOptions(reproducible=True, fill=x)) for x in ("lower", "full"))
    assert to_host(lower).tobytes() == np.tril(to_host(full)).tobytes()


def test_a_plan_tells_a_gram_product_from_another_at_each_call(world, monkeypatch):
    monkeypatch.setattr("distgemm.compiler.legalize.triangles._heights", lambda stairs: [64])
    monkeypatch.setattr("distgemm.compiler.legalize.triangles._WORTHWHILE", np.inf)
    both = integers(RANDOM(3), (2, 130 * world.size, 150), 99, complex)
    v, w = (world.shard(each, 0) for each in both)
    sharded = {"a_layout": dg.Sharded(0), "b_layout": dg.Sharded(0), "split": "k"}
    with dg.plan(v, v, alpha=2j, options=dg.MatmulOptions(conjugate_transpose_a=True), **sharded) as plan:
        assert "x 130), and 2 of other sizes" in world.gather(plan.explain())[0]
        world.equal(plan(v, v), 2j * both[0].conj().T @ both[0])
        world.equal(plan(v, w), 2j * both[0].conj().T @ both[1])
        world.equal(plan(w, w.copy() if world.is_last else w), 2j * both[1].conj().T @ both[1])


def test_a_triangle_keeps_to_a_memory_limit(world, limit_memory):
    limit_memory(60_000)
    a = integers(RANDOM(4), (3, 150, 7), 99, float)
    out = world.put(poisoned((3, 150, 150), float))
    with dg.plan(world.put(a), world.put(a), out=out, options=dg.MatmulOptions(fill="upper", transpose_b=True)) as plan:
        plan(world.put(a), world.put(a), out=out)
        assert plan.stats.peak_workspace_bytes <= 60_000
    world.equal(out, np.where(np.tri(150).T, a @ a.swapaxes(1, 2), poisoned((), float)))


def test_what_has_no_triangle_is_refused(world):
    a, lower = world.put(np.ones((3, 3))), dg.MatmulOptions(fill="lower")
    world.refuses(dg.ArgumentError, r"shape \(3, 2\) is no square", dg.matmul, a, a[:, :2], options=lower)
    world.refuses(dg.ArgumentError, r"shape \(1,\) is no square", dg.matmul, a[:1], a[0], options=lower)
    world.refuses(dg.UnsupportedError, "use matmul", dg.einsum, "ij,jk", a, a, options=lower)
    if world.size > 1:
        mixed = lower if world.is_last else dg.MatmulOptions()
        world.refuses(dg.ArgumentError, "options.fill", dg.matmul, a, a, options=mixed)
    with pytest.raises(dg.ArgumentError, match="fill is 'L'"):
        dg.MatmulOptions(fill="L")


@pytest.mark.parametrize("split", ["auto", "k"])
def test_a_linear_layer_with_block_scales(world, split):
    random, (m, n, k) = RANDOM(5), (9, 260, 300)
    x, w = integers(random, (m, k), 8, float), integers(random, (n, k), 8, float)
    x_scale, w_scale = random.integers(1, 9, (m, 3)) / 4, np.arange(1, 10).reshape(3, 3) / 2
    options = dg.MatmulOptions(transpose_b=True, type_a=E4M3, type_b=E4M3, type_d="float32")
    result = dg.matmul(
        *(world.shard(each, 1, E4M3) for each in (x, w)),
        a_scale=world.put(x_scale, np.float32),
        b_scale=world.put(w_scale, np.float32).T,
        a_layout=dg.Sharded("k"),
        b_layout=dg.Sharded("k"),
        split=split,
        options=options,
    )
    world.equal(result, (x * x_scale.repeat(128, 1)[:, :k]) @ (w * np.kron(w_scale, np.ones((128, 128)))[:n, :k]).T)


def test_a_scales_shape_is_read_anew_for_each_size(world):
    for m, rows in ((200, 200), (2, 2), (200, 2), (100, 1)):
        a, scale = integers(RANDOM(m), (m, 6), 9, float), np.arange(2.0, 2 + rows)[:, None]
        due = a * (scale if rows == m else scale.repeat(128, 0)[:m]) @ a[:2].T
        world.equal(dg.matmul(world.put(a), world.put(a[:2].T), a_scale=world.put(scale)), due)


def test_block_scales_that_cannot_be_applied_are_refused(world):
    a, scale = world.put(np.ones((130, 130))), world.put(np.ones((2, 2)))
    world.refuses(dg.ArgumentError, r"\(2, 2\) or \(2, 130\)", dg.matmul, a, a, b_scale=a[:, :2])
    world.refuses(dg.UnsupportedError, "block scales are real", dg.matmul, a, a, a_scale=scale * 1j)
    for option in ({"reproducible": True}, {"compute_type": "emulated"}, {"fast_accum": True}):
        options = dg.MatmulOptions(**option)
        world.refuses(dg.UnsupportedError, "do not go with", dg.matmul, a, a, a_scale=scale, options=options)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16))
def test_block_scales_in_the_kernel(world, seed):
    """Hopper converts no factor unless a split of k falls inside a block."""
    random, split = RANDOM(seed), "mnk"[seed % 3]
    m, n, k = (int(random.choice(sides)) for sides in ([9, 130, 400], [131, 256, 520], [200, 256 * world.size, 1000]))
    x, w = integers(random, (m, k), 2, float), integers(random, (k, n), 2, float)
    sides, blocks = random.choice([1, 128], 2), -(-k // 128)
    scales = [random.integers(1, 5, (-(-lines // side), blocks)) / 2 for lines, side in zip((m, n), sides)]
    left, right = (each.repeat(side, 0).repeat(128, 1)[:lines, :k] for each, side, lines in zip(scales, sides, (m, n)))
    c, dtype = integers(random, (m, n), 9, float), (np.float32, BF16)[seed % 2]
    arrays = {"a": world.put(x, E4M3), "b": world.put(w.T.copy(), E4M3).T if seed % 4 else world.put(w, E4M3)}
    arrays |= {"a_scale": world.put(scales[0], np.float32), "b_scale": world.put(scales[1], np.float32).T}
    arrays |= {"out": world.put(poisoned((m, n), dtype)), "c": world.put(c, dtype)}
    options, beta = dg.MatmulOptions(type_a=E4M3, type_b=E4M3), seed % 5 % 2
    with dg.plan(**arrays, alpha=2, beta=beta, split=split, options=options) as plan:
        world.equal(plan(**arrays), exact((2 * (x * left) @ (w * right.T) + beta * c).astype(dtype)))
    is_hopper = world.context._dispatcher.engine.machine.card.version == (9, 0)
    if is_hopper and (world.size == 1 or split != "k"):
        assert not any("scaled" in name for name in plan._cache.latest.executor.program.buffers)
