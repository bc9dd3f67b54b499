"""An argument whose meaning would be lost is honoured or refused."""

import numpy as np
import pytest
from support.jobs import ROOT
from support.memory import to_host
from support.scenarios import BF16, exact

import distgemm as dg

pytestmark = pytest.mark.mpi
A, B = np.random.default_rng(0).integers(-9, 10, (2, 6, 6)).astype(float)


class WithUnit(np.ndarray):
    def __array_ufunc__(self, *arguments, **keywords):
        return NotImplemented


class Labelled(np.ndarray):
    label = "only an attribute"


class Wrapper:
    """Hands on whatever it lacks to its numbers, as Pint's quantities do."""

    units = "metre"

    def __getattr__(self, name):
        return getattr(A, name)


MASKED = np.ma.array(A, mask=np.eye(6))
LOSSY = {
    "own arithmetic": A.view(WithUnit),
    "masked": MASKED,
    "masked rows": list(MASKED),
    "masked elements": [list(row) for row in MASKED],
    "rows with a unit": tuple(A.view(WithUnit)),
    "a wrapper": Wrapper(),
}


@pytest.mark.parametrize("role", ["a", "b", "c", "out"])
@pytest.mark.parametrize("kind", LOSSY)
def test_an_array_with_a_mask_or_a_unit_on_one_rank(world, kind, role):
    arrays = {"a": A, "b": B, "c": A, "out": np.zeros((6, 6))} | ({role: LOSSY[kind]} if world.is_last else {})
    world.refuses(dg.UnsupportedError, f"{role}: .*would be lost; pass", dg.matmul, **arrays)


@pytest.mark.parametrize("name", ["alpha", "beta", "a_scale", "d_scale"])
@pytest.mark.parametrize("value", [np.ma.masked, np.ma.array(2.0, mask=True), np.array(2.0).view(WithUnit)])
def test_a_scalar_with_a_mask_or_a_unit(world, name, value):
    world.refuses(dg.UnsupportedError, f"{name}: .*would be lost", dg.matmul, A, B, A, **{name: value})


def test_astropys_masks_and_units(world):
    if world.size > 1:
        pytest.skip("importing Astropy on many ranks is slow, and shows nothing new")
    masked, units = pytest.importorskip("astropy.utils.masked"), pytest.importorskip("astropy.units")
    for array in (masked.Masked(A, mask=np.eye(6)), A * units.km):
        world.refuses(dg.UnsupportedError, "would be lost", dg.matmul, array, B)
        world.refuses(dg.UnsupportedError, "would be lost", dg.redistribute, array, dg.Replicated(), dg.Root())


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_subclasses_that_leave_the_numbers_alone(world, tmp_path):
    mapped = np.memmap(tmp_path / "a", float, "w+", shape=A.shape)
    mapped[:] = A
    for array in (mapped, np.matrix(A), A.view(Labelled), A.tolist(), list(A)):
        world.equal(dg.matmul(array, B), A @ B)


def test_a_misaligned_output_behind_dlpack_is_written():
    class Exported:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    out = np.zeros(A.nbytes + 1, np.uint8)[1:].view(float).reshape(A.shape)
    dg.matmul(A, B, out=Exported(out))
    np.testing.assert_array_equal(out, A @ B)


@pytest.mark.parametrize("split", ["m", "k"])
def test_an_int32_result_wraps_as_the_manual_says(world, split):
    a = world.put(np.full((4, 4), 100), np.int8)
    world.equal(dg.matmul(a, a, alpha=100_000, split=split), 4_000_000_000 - 2**32)
    world.equal(dg.matmul(a, a, alpha=100_000, options=dg.MatmulOptions(type_d="float64"), split=split), 4e9)
    manual = " ".join((ROOT / "docs" / "precision.md").read_text().split())
    assert "An int32 result wraps modulo 2³², also where alpha" in manual


@pytest.mark.parametrize("split", ["m", "k"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, BF16])
@pytest.mark.parametrize("source", ["product", "bias"])
@pytest.mark.parametrize("epilog", ["gelu", "relu"])
def test_activations_at_their_limits(world, epilog, source, dtype, split):
    """Aligned and large enough for cuBLASLt to fuse the epilog."""
    limits, due = np.resize([-np.inf, np.inf, np.nan, -6e4], 256), np.resize([0, np.inf, np.nan, 0], 256)
    a, b, bias = np.ones((256, 64)), np.zeros((64, 256)), np.zeros(256)
    (b[0] if source == "product" else bias)[:] = limits
    a, b, bias = (world.put(each, dtype) for each in (a, b, bias))
    result = dg.matmul(a, b, bias=bias, options=dg.MatmulOptions(epilog=epilog), split=split)
    np.testing.assert_array_equal(exact(to_host(result)), np.broadcast_to(due, (256, 256)))


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("in_place", [False, True])
def test_gelu_beside_infinities_in_a_batch_with_c(world, order, in_place):
    random = np.random.default_rng(0)
    a, b, c = (random.integers(1, 4, shape) * 1.0 for shape in ((3, 136, 72), (3, 72, 264), (3, 136, 264)))
    a[1, 5, 70], a[2, 130, 3], b[0, 9, 200] = -np.inf, np.nan, -np.inf
    c[2, 7, 9], c[0, 100, 3], c[1, 8, 255] = np.inf, -(2.0**126), -np.inf
    with np.errstate(invalid="ignore"):
        x = 2 * (a @ b) - 3 * c
    due = np.where(x < 0, 0, x)  # nothing here is near zero
    if order == "F":
        addend, out = (world.put(each.swapaxes(1, 2).copy(), BF16).swapaxes(1, 2) for each in (c, np.ones_like(x)))
    else:
        addend, out = world.put(c, BF16), world.put(np.ones_like(x), BF16)
    out, gelu = addend if in_place else out, dg.MatmulOptions(epilog="gelu")
    dg.matmul(world.put(a, BF16), world.put(b, BF16), addend, alpha=2, beta=-3, out=out, options=gelu, split="m")
    np.testing.assert_array_equal(exact(to_host(out)), exact(due.astype(BF16)))
