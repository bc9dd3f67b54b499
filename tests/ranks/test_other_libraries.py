"""PyTorch tensors and DLPack arrays, wherever the back end computes."""

import numpy as np
import pytest

import distgemm as dg

pytestmark = pytest.mark.mpi
A, B = np.random.default_rng(0).integers(-3, 4, (2, 24, 24)).astype(float)


@pytest.fixture
def torch(world):
    if world.size > 2:
        pytest.skip("importing PyTorch on many ranks is slow, and shows nothing new")
    return pytest.importorskip("torch")


@pytest.fixture(params=["host", "engine"])
def device(request, world):
    return f"cuda:{world.context.device}" if world.on_gpu and request.param == "engine" else "cpu"


@pytest.mark.parametrize(
    ("name", "result"), [("float64",) * 2, ("bfloat16",) * 2, ("float8_e4m3fn", "bfloat16"), ("int8", "int32")]
)
def test_tensors_in_and_out(torch, device, name, result):
    a, b = (torch.tensor(each).to(getattr(torch, name)).to(device) for each in (A, B))
    d = dg.matmul(a, b.T, split="k")
    assert (d.dtype, d.device) == (getattr(torch, result), a.device)
    np.testing.assert_array_equal(d.double().cpu(), A @ B.T)
    address = d.data_ptr()
    assert dg.matmul(b, a, out=d.T).data_ptr() == address
    np.testing.assert_array_equal(d.double().cpu(), (B @ A).T)


def test_an_fp8_result(torch, device):
    a = torch.tensor(A, device=device, dtype=torch.float32)
    d = dg.matmul(a, a, options=dg.MatmulOptions(type_d=torch.float8_e5m2))
    assert torch.equal(d.float(), (a @ a).to(torch.float8_e5m2).float())


@pytest.mark.parametrize("split", ["m", "k"])
def test_lazy_conjugation_and_negation(world, torch, device, split):
    z = A + 1j * B
    a, out = torch.tensor(z, device=device), torch.zeros(24, 24, dtype=torch.complex128, device=device)
    # One rank has its conjugate worked out, and the others have it pending.
    rows = a.conj().tensor_split(world.size)[world.rank]
    rows = rows.resolve_conj() if world.rank == 1 else rows
    dg.matmul(a.mH, rows, a.conj(), b_layout=dg.Sharded(0), out=out.conj(), split=split)
    np.testing.assert_array_equal(out.cpu(), (z.conj().T @ z.conj() + z.conj()).conj())
    np.testing.assert_array_equal(dg.matmul(a.conj().imag, a.real, split=split).cpu(), -B @ A)


def test_a_host_array_known_only_by_dlpack():
    class Exported:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    out = np.full((24, 24), np.nan)
    dg.matmul(Exported(A.T), Exported(B), out=Exported(out))
    np.testing.assert_array_equal(out, A.T @ B)


def test_a_result_ignores_pytorchs_default_device(torch, device):
    a = torch.ones(3, 3, device=device)
    with torch.device("meta"):
        d = dg.matmul(a, a)
    assert d.device == a.device and (d == 3).all()


def test_repeated_calls_that_copy_c_first(world, torch, device):
    a, c = torch.tensor(A, device=device), torch.zeros(24, 24, dtype=torch.float64, device=device)
    rows = c.tensor_split(world.size)[world.rank]
    with dg.plan(a, a, c, out=rows, c_layout=dg.Replicated(), out_layout=dg.Sharded(0)) as plan:
        for _ in range(3):
            c.copy_(a)
            np.testing.assert_array_equal(
                plan(a, a, c, out=rows).cpu(), np.array_split(A @ A + A, world.size)[world.rank]
            )
