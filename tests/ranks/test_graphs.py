"""Planned calls captured into CUDA graphs, and small host operands that stay on the CPU."""

import gc

import numpy as np
import pytest

import distgemm as dg

pytestmark = [pytest.mark.mpi, pytest.mark.gpu]
LATER = dg.MatmulOptions(blocking=False)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def integers(seed, *shape):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)


def capture(cupy, work):
    """In CUDA's strictest mode, which forbids an allocation."""
    gc.collect()  # CuPy spoils a capture if it destroys an earlier graph meanwhile
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        try:
            work()
        finally:
            graph = stream.end_capture()
    return graph


@pytest.mark.parametrize(("split", "steps"), [("k", None), ("m", None), ("k", [1, 2, 1, 2])])
def test_a_graph_replays_beside_other_calls(world, cupy, force_steps, split, steps):
    if world.size > 1 and world.context.transport != "nccl":
        pytest.skip("needs NCCL")
    if steps:
        force_steps(steps, overlap=True)
    b = integers(0, 90, 70)
    x, y, out = world.put(integers(1, 110, 90), np.float16), world.put(b), cupy.empty((110, 70), np.float32)
    with dg.plan(x, y, out=out, options=LATER, split=split) as plan:  # widening x takes workspace
        plan(x, y, out=out, alpha=3)
        dg.synchronize()
        graph = capture(cupy, lambda: plan(x, y, out=out, alpha=2))
        for seed in (2, 3):
            a, large = integers(seed, 110, 90), integers(seed, 300 * seed, 90)
            world.equal(dg.matmul(world.put(large, np.float16), y), large @ b)  # the shared workspace grows
            x[...], out[...] = world.put(a, np.float16), np.nan
            cupy.cuda.Device().synchronize()
            graph.launch()
            cupy.cuda.Device().synchronize()
            world.equal(out, 2 * a @ b)
        world.equal(plan(x, y, out=out), a @ b)


def test_pytorch_captures_a_chain_of_calls(world):
    if world.size > 2 or (world.size > 1 and world.context.transport != "nccl"):
        pytest.skip("needs NCCL, and PyTorch is slow to import on many ranks")
    torch = pytest.importorskip("torch")
    x, w = (torch.tensor(integers(seed, 32, 32), device="cuda") for seed in (0, 1))
    graph = torch.cuda.CUDAGraph()
    with dg.plan(x, w, options=LATER, split="k") as plan:
        plan(x, w)
        dg.synchronize()
        with torch.cuda.graph(graph):
            y = plan(plan(x, w), w)
        x.copy_(torch.tensor(integers(2, 32, 32)))
        graph.replay()
        np.testing.assert_array_equal(y.cpu(), integers(2, 32, 32) @ integers(1, 32, 32) @ integers(1, 32, 32))


def test_a_call_that_cannot_be_captured_says_why(world, cupy):
    a, on_host = world.put(integers(0, 16, 16)), integers(0, 16, 16)
    exact = dg.MatmulOptions(blocking=False, reproducible=True)
    plans = [dg.plan(x, a, options=options) for x, options in ((a, dg.MatmulOptions()), (on_host, LATER), (a, exact))]
    for plan, x in zip(plans, (a, on_host, a)):
        plan(x, a)
    unused = dg.plan(a, a, options=LATER)
    dg.synchronize()
    for reason, work in (
        ("no plan", lambda: dg.matmul(a, a, options=LATER)),
        ("blocking=False", lambda: plans[0](a, a)),
        ("on the host", lambda: plans[1](on_host, a)),
        ("guard", lambda: plans[2](a, a)),
        ("not run yet", lambda: unused(a, a)),
    ):
        world.refuses(dg.UnsupportedError, f"cannot be captured.*{reason}", capture, cupy, work)
    world.equal(unused(a, a), on_host @ on_host)


def test_small_host_operands_stay_on_the_cpu_unless_cuda_is_named(world, monkeypatch):
    monkeypatch.delenv("DISTGEMM_BACKEND", raising=False)
    small, large = integers(0, 24, 24), np.broadcast_to(np.float32(1), (16384, 16384))
    for backend, kernel in (("auto", "numpy"), ("cuda", "cublaslt")):
        with dg.Context(backend=backend, transport="mpi") as context:
            with dg.plan(small, small, split="k", comm=context) as plan:
                world.equal(plan(small, small), small @ small)
                assert plan.stats.kernel == kernel
            for rows in (5, 6, 7):
                world.equal(dg.matmul(small[:rows], small, comm=context), small[:rows] @ small)
            assert dg.plan(world.put(small), small, comm=context).stats.kernel == "cublaslt"
            assert dg.plan(large, large, comm=context).stats.kernel in ("cublaslt", "emulated")
