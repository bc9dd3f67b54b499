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


@pytest.mark.filterwarnings("ignore:.*(prototype|MaskedTensor)")
def test_tensors_without_storage_of_their_own(world, torch, device):
    a = torch.tensor(A, device=device)
    freed = a.clone()
    freed_rows = freed[1:]
    freed.untyped_storage().resize_(0)
    masked, nested = torch.masked.masked_tensor(a, a > 0), torch.nested.nested_tensor([a[0], a[1, :3]])
    np.testing.assert_array_equal(dg.matmul(a, a, out=a.clone()).cpu(), A @ A)
    for tensor in (masked, nested, freed, freed_rows, a.to_sparse(), a.to("meta")):
        for role in ("a", "out"):
            arrays = {"a": a, "b": a, "out": a.clone()} | ({role: tensor} if world.is_last else {})
            world.refuses(dg.UnsupportedError, f"{role}: it is a", dg.matmul, **arrays)
    for transformed in (
        torch.vmap(lambda x: dg.matmul(x, a)),
        torch.func.grad(lambda x: dg.matmul(x, a).sum()),
        torch.func.functionalize(lambda x: dg.matmul(x, a)),
    ):
        world.refuses(dg.UnsupportedError, "no dense storage of its own", transformed, a[None])


@pytest.mark.filterwarnings("ignore:an operand requires a gradient")
def test_tensor_subclasses(world, torch, device):
    class Labelled(torch.Tensor):
        label = "only an attribute"

    class Doubled(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            return 2 * super().__torch_function__(function, types, arguments, keywords)

    a = torch.tensor(A, device=device)
    np.testing.assert_array_equal(dg.matmul(a.as_subclass(Labelled), torch.nn.Parameter(a)).cpu(), A @ A)
    world.refuses(dg.UnsupportedError, "arithmetic of its own", dg.matmul, a.as_subclass(Doubled), a)


@pytest.mark.parametrize("form", ["matmul", "view", "plan", "gemm"])
def test_autograd_sees_a_write(torch, device, form):
    a, w = torch.tensor(A, device=device), torch.tensor(B, device=device)
    with dg.plan(a, a, out=w) as plan:
        write = {
            "matmul": lambda: dg.matmul(a, a, out=w),
            "view": lambda: dg.matmul(a[:5], a, out=w[:5]),
            "plan": lambda: plan(a, a, out=w),
            "gemm": lambda: dg.gemm(dg.GemmDesc(24, 24, 24, beta=1), a, a, w),
        }[form]
        for _ in range(2):
            y = (torch.ones_like(w, requires_grad=True) * w).sum()
            write()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                y.backward()
    with torch.inference_mode():
        np.testing.assert_array_equal(dg.matmul(a, a, out=torch.empty_like(a)).cpu(), A @ A)


@pytest.mark.gpu
@pytest.mark.parametrize("busy", ["current", "named"])
def test_whatever_prepares_a_call_follows_its_stream(world, torch, busy):
    z, alpha = torch.zeros(24, 24, dtype=torch.complex128, device="cuda"), torch.zeros((), device="cuda")
    on_host, b = torch.zeros_like(z, device="cpu").pin_memory(), torch.tensor(B, device="cuda")
    current, named = torch.cuda.Stream(), torch.cuda.Stream()
    for a, scale in ((z.conj().imag, 1), (on_host.conj().imag, 1), (z.imag, alpha)):
        for factor in (1, 2, 3):  # later calls are planned already, and quick enough to overtake a copy
            values = torch.tensor(1j * factor * A, device="cuda")
            torch.cuda.synchronize()
            with torch.cuda.stream(current if busy == "current" else named):
                torch.cuda._sleep(10**8)
            with torch.cuda.stream(named):
                z.copy_(values), on_host.copy_(values, non_blocking=True), alpha.fill_(-factor)
            with torch.cuda.stream(current):
                result = dg.matmul(a, b, alpha=scale, stream=named)
            np.testing.assert_array_equal(result.cpu(), -factor * (factor if scale is alpha else 1) * A @ B)
