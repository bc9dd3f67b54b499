"""The table of types in the manual, the epilogs, and the scales."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.memory import BYTES_ON_GPU, to_host
from support.scenarios import BF16, E4M3, E5M2, exact

import distgemm as dg

pytestmark = pytest.mark.mpi


def documented_rows():
    """(A, B, compute type, default result, x, y) for each pair of operand types in the table."""
    text = (Path(__file__).parents[2] / "docs" / "precision.md").read_text()
    section = text[text.index("## Supported combinations") :].split("\n## ")[0]
    for line in re.findall(r"^\| [a-z].*\|$", section, re.MULTILINE):
        a, b, compute, result, *bounds = (cell.strip(" `") for cell in line.strip("|").split("|"))
        x, y = (0 if cell == "0" else 2.0 ** int(cell.removeprefix("2^")) for cell in bounds)
        yield from ((first, second, compute, result, x, y) for first in a.split(", ") for second in b.split(", "))


def draw(random, shape, name):
    dtype = np.dtype(name)
    if "int" in name:
        return random.integers(ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max + 1, shape).astype(dtype)
    values = random.standard_normal(shape) + 1j * random.standard_normal(shape)
    return (values if dtype.kind == "c" else values.real).astype(dtype)


def place(world, array):
    """CuPy has no int4 arrays."""
    return array if array.dtype == ml_dtypes.int4 else world.put(array)


def declared(**arrays):
    return {f"type_{role}": array.dtype for role, array in arrays.items() if array.dtype in BYTES_ON_GPU}


@pytest.mark.parametrize(("type_a", "type_b", "compute", "result", "x", "y"), list(documented_rows()))
def test_every_documented_combination_keeps_its_bound(world, type_a, type_b, compute, result, x, y):
    random, k = np.random.default_rng(11), 83
    a, b = draw(random, (19, k), type_a), draw(random, (k, 21), type_b)
    wide_a, wide_b = (exact(each).astype(np.clongdouble) for each in (a, b))
    due, magnitude = wide_a @ wide_b, np.abs(wide_a) @ np.abs(wide_b)
    options = dg.MatmulOptions(compute_type=compute, **declared(a=a, b=b))
    # A k split, then the other way round. With many ranks the operands' order adds nothing.
    for left, right, flip, split in [(a, b, False, "k"), (b.T, a.T, True, "m")][: 1 + (world.size < 3)]:
        if flip:
            options = dg.MatmulOptions(compute_type=compute, **declared(a=b, b=a))
        d = to_host(dg.matmul(place(world, left), place(world, right), options=options, split=split))
        assert d.dtype == result
        roundoff = 0 if "int" in result else float(ml_dtypes.finfo(d.dtype).eps) / 2
        assert (np.abs(exact(d.T if flip else d) - due) <= ((k + 4) * x + y) * magnitude + roundoff * np.abs(due)).all()


def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


@pytest.mark.parametrize("split", ["n", "k"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-14), (np.float32, 3e-6), (BF16, 5e-3), (E4M3, 5e-3)])
def test_epilogs_are_applied_once(world, dtype, tolerance, split):
    random, result = np.random.default_rng(2), BF16 if dtype is E4M3 else dtype
    a, b = (random.integers(-3, 4, (2, *shape)).astype(dtype) for shape in ((16, 48), (48, 32)))
    c, bias = draw(random, (2, 16, 32), np.dtype(result).name), draw(random, 32, np.dtype(result).name)
    for epilog in dg.Epilog if world.size < 3 else ["gelu_bias"]:
        due = exact(a) @ exact(b) / 16 - 0.5 * exact(c) + exact(bias) * ("bias" in epilog)
        due = gelu(due) if "gelu" in epilog else np.maximum(due, 0) if "relu" in epilog else due
        options = dg.MatmulOptions(epilog=epilog.upper(), **declared(a=a, b=b))
        given = world.put(bias) if "bias" in epilog else None
        d = dg.matmul(
            world.put(a), world.put(b), world.put(c), alpha=1 / 16, beta=-0.5, bias=given, options=options, split=split
        )
        np.testing.assert_allclose(exact(to_host(d)), due, tolerance, tolerance, err_msg=epilog)


@pytest.mark.parametrize("epilog", ["relu", "gelu"])
@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_activations_keep_nan(world, dtype, epilog):
    a = np.ones((32, 32), dtype)
    a[3, 5] = np.nan
    d = exact(
        to_host(dg.matmul(world.put(a), world.put(np.ones_like(a)), options=dg.MatmulOptions(epilog=epilog), split="m"))
    )
    assert np.isnan(d[3]).all() and (np.delete(d, 3, 0) == 32).all()


@pytest.mark.parametrize("split", ["m", "k"])
@pytest.mark.parametrize("form", ["number", "scalar array", "vector", "mixed"])
def test_fp8_scales(world, form, split):
    random = np.random.default_rng(3)
    a, b = random.integers(-4, 5, (32, 64)).astype(E4M3), random.integers(-4, 5, (48, 64)).astype(E5M2)
    rows, columns = (2.0 ** random.integers(-3, 3, n) for n in (32, 48))
    rows, columns = {"vector": (rows, columns), "mixed": (0.5, columns)}.get(form, (0.5, 8.0))
    scales = [each if form == "number" else world.put(each, np.float32) for each in (rows, columns)]
    options = dg.MatmulOptions(transpose_b=True, type_d="float32", fast_accum=form == "number", **declared(a=a, b=b))
    d = dg.matmul(
        world.put(a), world.put(b), a_scale=scales[0], b_scale=scales[1], alpha=3, options=options, split=split
    )
    world.equal(d, 3 * np.reshape(rows, (-1, 1)) * (exact(a) @ exact(b).T) * columns)


@pytest.mark.parametrize("dtype", [E4M3, E5M2, BF16, np.float16])
def test_narrowing_rounds_to_nearest_even_and_fp8_saturates(world, dtype):
    everything = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    values = everything[np.isfinite(everything)].reshape(-1, 1)
    one, options = world.put([[1]], np.float32), dg.MatmulOptions(type_d=dtype)
    d = dg.matmul(world.put(values), one, d_scale=world.put(0.75, np.float32), options=options)
    largest = float(ml_dtypes.finfo(dtype).max)
    world.equal(exact(to_host(d, dtype)), exact((0.75 * values).clip(-largest, largest).astype(dtype)))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_fp8_value_widens_exactly(world, dtype):
    values = np.arange(256, dtype=np.uint8).view(dtype).reshape(-1, 1)
    world.equal(
        dg.matmul(world.put(values), world.put([[1]], np.float32), options=dg.MatmulOptions(type_a=dtype)).real,
        exact(values),
    )


def test_operands_are_converted_first(world):
    a, b = world.put([[1 + 2**-9, 1000.4, -2.5]]), world.put(np.eye(3))
    world.equal(dg.matmul(a, b, options=dg.MatmulOptions(type_a="bfloat16")), [[1, 1000, -2.5]])
    world.equal(dg.matmul(a, b, options=dg.MatmulOptions(type_a="int8", type_b="int4")), [[1, 127, -2]])
    world.equal(dg.matmul(a * 0, b, a, options=dg.MatmulOptions(type_c="int4")), [[1, 7, -2]])


@pytest.mark.parametrize("split", ["m", "k"])
def test_int32_wraps_and_int8_saturates(world, split):
    k = 2**17 + 64
    a, b = world.put(np.full((2, k), -128), np.int8), world.put(np.full((k, 1), -128), np.int8)
    world.equal(dg.matmul(a, b, split=split), k * 2**14 - 2**32)
    a, b = world.put([[100], [-100], [3]], np.int8), world.put([[5]], np.int8)
    world.equal(
        dg.matmul(a, b, d_scale=0.5, options=dg.MatmulOptions(type_d="int8"), split=split), [[127], [-128], [8]]
    )
    world.equal(
        dg.matmul(a, b, a_scale=0.25, options=dg.MatmulOptions(type_d="float32"), split=split), [[125], [-125], [3.75]]
    )


def test_scale_type(world):
    a = world.put([[3]], np.int8)
    world.refuses(dg.ArgumentError, "scale_type='float64'", dg.matmul, a, a, alpha=0.5)
    world.equal(dg.matmul(a, a, alpha=1 / 3, options=dg.MatmulOptions(scale_type="float64")), 3)
    one, third = world.put([[1.0]]), dg.MatmulOptions(scale_type="float32")
    world.equal(dg.matmul(one, one, alpha=1 / 3, options=third), float(np.float32(1 / 3)))
    world.refuses(dg.ArgumentError, "beyond the range", dg.matmul, one, one, alpha=1e-60, options=third)


@pytest.mark.mpi(min_size=2)
def test_narrow_types_cross_the_wire_narrow(world):
    n, stripes = 8 * world.size, dg.Sharded("k")

    def planned(dtype, fields, **keywords):
        a, b = world.put(np.ones((n, n)), dtype), world.shard(np.ones((n, n)), 0, dtype)
        with dg.plan(
            a, b, b_layout=stripes, out_layout=dg.Sharded("m"), options=dg.MatmulOptions(**fields), **keywords
        ) as plan:
            world.equal(plan(a, b), n)
            return plan.stats.bytes_received / (n * (n - 8))

    assert planned(np.int8, {"compute_type": "64f"}, split="m") == 1
    assert planned(np.float32, {"type_b": "e4m3"}, split="m") == 1
    assert planned(BF16, {}, split="k") == 4
    assert planned(BF16, {"reduce_type": "bf16"}, split="k") == 2
    assert planned(np.float32, {"reduce_type": "float16"}, split="k") == 2


def test_integer_products_add_floating_terms_unrounded(world):
    one, fraction = world.put([[1]], np.int8), world.put([[0.4]])
    world.equal(dg.matmul(one, one, fraction, beta=100), 41)
    world.equal(dg.matmul(one, one, fraction, bias=fraction[0]), 2)


def test_integer_sums_do_not_wrap_into_a_floating_result(world):
    a = world.put(np.full((1, 300_000), 127), np.int8)
    world.equal(
        dg.matmul(a, a.T, a_scale=2.0**-10, options=dg.MatmulOptions(type_d="float64")), 127**2 * 300_000 / 1024
    )
