"""reproducible=True gives the same bits everywhere, and in every release."""

import hashlib

import numpy as np
import pytest
from support.hard_inputs import scrambled
from support.memory import Embedded, to_host
from support.pieces import piece, random_layouts
from support.scenarios import BF16, E4M3, integers

import distgemm as dg

pytestmark = pytest.mark.mpi
WHOLE_VALUES = "replicated", "root", "even", "uneven", "cyclic", "box"
OPTIONS = dg.MatmulOptions(reproducible=True)
# Users publish results with these bits. A change that moves one of them is a break, whatever it gains.
DIGESTS = {
    (np.float64, 0): "e31270d68bcc16de",
    (np.float64, 40): "481d8fac5a4df853",
    (np.float32, 0): "bafe11c38f424c90",
    (np.complex128, 0): "cccb0b5d9456effe",
    (np.complex64, 20): "344ce6ed6b46eee7",
    (np.float16, 0): "9965ae0f8cfed0ec",
    (BF16, 3): "37399bcd65ae39dc",
}


def anywhere(world, seed, a, b, c=None, **keywords):
    """The whole result of a product from random layouts, strides and memories."""
    random, own = np.random.default_rng([seed, world.size]), np.random.default_rng([seed, world.rank])
    for role, whole in (("a", a), ("b", b), ("c", c)):
        if whole is not None:
            layout = keywords[f"{role}_layout"] = random_layouts(random, whole.shape, world.size, WHOLE_VALUES)[
                world.rank
            ]
            mine, on_device = piece(whole, layout, world.rank, world.size), world.on_gpu and own.random() < 0.7
            keywords[role] = None if mine is None else Embedded(own, mine.shape, whole.dtype, mine, on_device).array
    shape = (*a.shape[:-1], b.shape[-1])
    layout = random_layouts(random, shape, world.size, WHOLE_VALUES)[world.rank]
    d = to_host(dg.matmul(**keywords, out_layout=layout))
    places = world.gather((piece(np.arange(np.prod(shape)).reshape(shape), layout, world.rank, world.size), d))
    whole = np.empty(shape, next(d.dtype for _, d in places if d is not None))
    for indices, values in places:
        if indices is not None:
            whole.reshape(-1)[indices] = values
    return whole


@pytest.mark.parametrize(("dtype", "spread"), DIGESTS, ids=lambda each: getattr(each, "__name__", str(each)))
def test_the_digest_under_every_split(world, force_steps, limit_memory, dtype, spread):
    if world.size == 8 and not world.on_gpu and dtype is not np.complex128:
        pytest.skip("eight ranks on a few cores are slow, and five take every type")
    shapes = (3, 11, 67), (67, 9), (3, 11, 9), (9,)
    a, b, c, bias = (scrambled(shape, dtype, salt, spread) for salt, shape in enumerate(shapes))
    alpha, beta = (0.3 - 1.7j, -1.1 + 0.6j) if a.dtype.kind == "c" else (0.3, -1.1)
    keywords = {"alpha": alpha, "beta": beta, "bias": world.put(bias), "options": OPTIONS}
    grid = {"m": 2, "k": world.size // 2} if world.size > 1 else "auto"
    for seed, split in enumerate(["batch", "m", "n", "k", grid, "auto", "k"]):
        if seed == 5:
            limit_memory(600_000)
        if seed == 6:
            limit_memory(None)
            force_steps([2, 1, 2, 2], overlap=True)
        d = anywhere(world, seed, a, b, c, split=split, **keywords)
        assert hashlib.sha256(d.tobytes()).hexdigest()[:16] == DIGESTS[dtype, spread], split
    a, b, c, bias, d = (x.astype(complex) for x in (a, b, c, bias, d))
    tolerance = {2: 2.0**-7, 4: 1e-6, 8: 1e-6 if dtype is np.complex64 else 1e-14, 16: 1e-14}[np.dtype(dtype).itemsize]
    assert (
        abs(d - (alpha * a @ b + beta * c + bias)) <= tolerance * (2 * abs(a) @ abs(b) + 2 * abs(c) + abs(bias))
    ).all()


def term_by_term(a, b):
    """IEEE arithmetic, with a complex product as four real ones."""

    def total(*pairs):
        return sum((x[:, :, None] * y[None]).sum(axis=1) for x, y in pairs)

    with np.errstate(invalid="ignore"):
        if a.dtype.kind != "c":
            return total((a, b))
        parts = total((a.real, b.real), (-a.imag, b.imag)), total((a.real, b.imag), (a.imag, b.real))
    return np.stack(parts, axis=-1).view(a.dtype)[..., 0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])
def test_nan_and_infinity_are_where_ieee_puts_them(world, dtype):
    random = np.random.default_rng(3)
    a, b = (integers(random, shape, 4, dtype).astype(dtype) for shape in ((14, 9), (9, 12)))
    for x in (a, b):
        reals = x.reshape(-1).view(x.real.dtype)
        reals[random.choice(reals.size, 9, replace=False)] = [np.inf, -np.inf] * 4 + [np.nan]
    expected = term_by_term(a, b).view(a.real.dtype)
    assert all(kind(expected).any() for kind in (np.isnan, np.isposinf, np.isneginf, np.isfinite))
    expected = np.where(np.isnan(expected), np.nan, expected + 0)
    for seed, split in enumerate(["k", "m"]):
        assert anywhere(world, seed, a, b, split=split, options=OPTIONS).tobytes() == expected.tobytes()


def test_sums_overflow_only_at_the_end(world):
    a, b = np.array([[1e308, 1e308, -1e308], [1e308, 1e308, 0], [5e-324, 0, 0]]), np.array([[1.0, -1], [1, -1], [1, 0]])
    world.equal(
        anywhere(world, 0, a, b, split="k", options=OPTIONS), [[1e308, -np.inf], [np.inf, -np.inf], [5e-324, -5e-324]]
    )


def test_the_epilog_keeps_subnormals_and_writes_one_nan(world):
    a, b = np.float32([[1e-20], [np.inf], [-0.0]]), np.float32([[1e-20, 0]])
    options = dg.MatmulOptions(reproducible=True, epilog="relu")
    d = anywhere(world, 0, a, b, np.float32([[0, -1], [-np.inf, 0], [0, 0]]), alpha=0.5, options=options)
    assert d.tobytes() == np.float32([[a[0, 0] * b[0, 0] / 2, 0], [np.nan, np.nan], [0, 0]]).tobytes() and d[0, 0]


@pytest.mark.parametrize(("dtype", "kernel_emulates"), [(np.int8, False), (E4M3, True)])
def test_narrow_types(world, dtype, kernel_emulates):
    random = np.random.default_rng(0)
    a, b = integers(random, (5, 33), 3, dtype), integers(random, (33, 4), 3, dtype)
    arrays, options = (
        (world.put(a, dtype), world.put(b, dtype)),
        dg.MatmulOptions(reproducible=True, type_a=dtype, type_b=dtype),
    )
    with dg.plan(*arrays, options=options, split="k") as plan:
        world.equal(plan(*arrays), a @ b)
        assert (plan.stats.kernel == "emulated") == kernel_emulates


def test_a_range_that_cannot_be_covered_is_refused_before_anything_is_written(world):
    a, b, out = world.put([[1, 1e-300]]), world.put([[1e-300], [1]]), world.put([[7]])
    world.refuses(dg.UnsupportedError, "span 10.. bits.*at most 510", dg.matmul, a, b, out=out, options=OPTIONS)
    world.equal(out, 7)
    world.equal(dg.matmul(a, b, options=dg.MatmulOptions(compute_type="emulated")), 2e-300)


@pytest.mark.parametrize(
    ("options", "keywords", "pattern"),
    [
        ({"epilog": "gelu"}, {}, "gelu"),
        ({"compute_type": "32f_fast_tf32"}, {}, "32f_fast_tf32"),
        ({"reduce_type": "float16"}, {}, "reduce_type"),
        ({}, {"out_layout": dg.Partial()}, "out is Partial"),
        ({}, {"b_layout": dg.Partial()}, "b is Partial"),
    ],
)
def test_what_cannot_keep_the_promise_is_refused(world, options, keywords, pattern):
    x, options = world.put(np.ones((2, 2), np.float32)), dg.MatmulOptions(reproducible=True, **options)
    world.refuses(dg.UnsupportedError, pattern, dg.matmul, x, x, options=options, **keywords)


def test_a_piece_that_repeats_along_the_batch_on_one_rank_only(world):
    a = np.arange(1.0, 2 * 3 * world.size + 1).reshape(2, 1, -1) ** 3
    a[1, :, :3] = a[0, :, :3]
    mine = world.shard(a, 2)
    if world.rank == 0:
        mine = (pytest.importorskip("cupy") if world.on_gpu else np).broadcast_to(mine[:1], mine.shape)
    layouts = {"a_layout": dg.Sharded("k"), "b_layout": dg.Sharded("k")}
    d = dg.matmul(mine, world.put(np.ones((3, 1))), options=OPTIONS, split="k", **layouts)
    world.equal(d, a.sum(axis=2, keepdims=True))


def test_a_scale_gives_the_same_bits_as_a_number_and_as_an_array(world):
    a = world.put(scrambled((9, 9), float, 0))
    x, y = (dg.matmul(a, a, alpha=0.3, a_scale=s, d_scale=s, options=OPTIONS) for s in (0.7, world.put([0.7])))
    assert to_host(x).tobytes() == to_host(y).tobytes()
