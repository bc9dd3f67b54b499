"""Streams, host operands, kernel choice and other libraries' arrays on the GPU."""

import gc
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.memory import poisoned, to_host
from support.scenarios import BF16, E4M3, exact

import distgemm as dg
from distgemm.cluster.cards import typical_card
from distgemm.ir.operations import Queue

pytestmark = [pytest.mark.mpi, pytest.mark.gpu]
QUEUED = dg.MatmulOptions(blocking=False)


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.fixture
def delay(cupy):
    """Keeps the current stream busy for a while."""
    source = 'extern "C" __global__ void spin(long long n) { for (long long t = clock64(); clock64() - t < n;); }'
    kernel = cupy.RawKernel(source, "spin")
    return lambda cycles=10**8: kernel((1,), (1,), (np.int64(cycles),))


@pytest.fixture
def alone(world):
    """A communicator for what does not depend on the number of ranks."""
    from mpi4py import MPI

    if world.size > 1:
        pytest.skip("runs on one rank")
    return MPI.COMM_SELF


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("overlap", [False, True])
def test_work_follows_the_callers_stream(world, cupy, delay, force_steps, named, overlap):
    force_steps([1, 1, 1 + overlap, 1], overlap)
    a, b, stream = cupy.zeros((64, 64)), cupy.ones((64, 64)), cupy.cuda.Stream(non_blocking=True)
    with dg.plan(a, b, split="k") as plan:
        plan(a, b)
        with stream:
            delay()
            a.fill(1)
            result = None if named else plan(a, b)
        world.equal(plan(a, b, stream=stream) if named else result, 64)


@pytest.mark.parametrize("is_summed_first", [False, True])
def test_a_host_operand_is_read_after_the_copy_that_fills_it(world, cupy, delay, is_summed_first):
    import cupyx

    a, b, stream = cupyx.zeros_pinned((64, 64)), cupy.ones((64, 64)), cupy.cuda.Stream(non_blocking=True)
    keywords = {"a_layout": dg.Partial(), "options": dg.MatmulOptions(compute_type="emulated")}
    out = cupy.zeros((64, 64))
    with dg.plan(a, b, out=out, stream=stream, **(keywords if is_summed_first else {})) as plan:
        plan(a, b, out=out)
        for value in (1, 2):
            with stream:
                delay()
                (value * b).get(out=a, blocking=False)
            world.equal(plan(a, b, out=out), 64 * value * (world.size if is_summed_first else 1))


@pytest.mark.parametrize("on_host", [False, True])
def test_the_per_thread_stream(world, cupy, delay, on_host):
    """Large enough for other threads to do the copying."""
    a, b = np.zeros((8192, 512)), cupy.zeros((512, 4))
    a, out = a if on_host else cupy.asarray(a), cupy.zeros((8192, 4))
    with cupy.cuda.Stream.ptds, dg.plan(a, b, out=out, options=QUEUED) as plan:
        for value in (1, 2, 3):
            a.fill(value)
            delay()
            b.fill(value)
            np.testing.assert_array_equal(plan(a, b, out=out).get(), 512 * value**2)


def test_a_call_from_a_new_thread(world, cupy, alone):
    a, out = cupy.ones((999, 3, 3)), cupy.zeros((999, 3, 3))
    with dg.plan(a, a, out=out) as plan:
        plan(a, a, out=out)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(plan, a, a, out=out, alpha=2).result()
    world.equal(out, 6)


def test_a_queued_call_does_not_wait_and_keeps_its_operands(world, cupy, delay):
    if world.context.transport != "nccl":
        pytest.skip("the MPI transport blocks")
    stream, b, out = cupy.cuda.Stream(non_blocking=True), cupy.ones((64, 64)), cupy.zeros((64, 64))
    with dg.plan(b, b, out=out, split="k", options=QUEUED, stream=stream) as plan:
        plan(b, b, out=out)
        a = cupy.full((64, 64), 3.0)
        cupy.cuda.Device().synchronize()
        world.gather(None)
        with stream:
            delay(10**9 // world.size)
        plan(a, b, out=out)
        is_busy, alive = not stream.done, weakref.ref(a)
        del a
        assert is_busy and alive() is not None
        dg.synchronize()
        gc.collect()
        assert stream.done and alive() is None
    world.equal(out, 192)


def test_two_calls_in_flight_do_not_corrupt_each_other(world, cupy, delay):
    random = np.random.default_rng(0)
    inputs = [random.integers(-99, 99, (2, 520, 520)).astype(np.int8) for _ in range(4)]
    streams, on_device = (
        [cupy.cuda.Stream(non_blocking=True) for _ in inputs],
        [cupy.asarray(each) for each in inputs],
    )
    with dg.plan(*on_device[0], split="k", options=QUEUED) as plan:
        plan(*on_device[0])
        cupy.cuda.Device().synchronize()
        with streams[0]:
            delay()
        gate = streams[0].record()
        for stream in streams:
            stream.wait_event(gate)
        results = [plan(*pair, stream=stream) for pair, stream in zip(on_device, streams)]
        dg.synchronize()
    for result, (a, b) in zip(results, inputs):
        world.equal(result, exact(a) @ exact(b))


def test_only_the_callers_thread_watches_the_transport(world, alone, cupy, delay, force_steps, monkeypatch):
    """Watching calls MPI, which may have been started for one thread."""
    engine, watchers = world.context._dispatcher.engine, set()
    monkeypatch.setattr(engine, "watch", lambda waited: watchers.add(threading.current_thread()))
    force_steps([1, 2, 1, 1], overlap=True)
    a, out = cupy.ones((512, 512)), np.zeros((512, 512))
    with dg.plan(a, a, out=out) as plan:
        plan(a, a, out=out)
        a *= 2  # before the delay, which compiling this could outlast
        with engine._side_streams[Queue.DOWNLOAD]:
            delay(10**9)
        world.equal(plan(a, a, out=out), 2048)
    assert watchers == {threading.current_thread()}


@pytest.mark.parametrize("order", "CF")
def test_host_operands_stream_through_a_small_limit(world, limit_memory, order):
    limit_memory(40 << 20)
    a, b, c = (np.random.default_rng(n).integers(-999, 999, (1501, 1501)).astype(float, order=order) for n in range(3))
    rows = dg.Sharded("m")
    mine = [np.array_split(each, world.size)[world.rank] for each in (a, c)]
    due = mine[0] @ b - mine[1]
    with dg.plan(mine[0], b, mine[1], beta=-1, out=mine[1], a_layout=rows, out_layout=rows) as plan:
        np.testing.assert_array_equal(plan(mine[0], b, mine[1], out=mine[1]), due)
        assert plan.stats.peak_workspace_bytes <= 40 << 20


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.complex128, np.complex64, np.float16, BF16])
def test_a_plain_product_allocates_only_the_kernels_workspace(cupy, alone, dtype):
    a, b, out = (cupy.asarray(np.ones((1024, 1024), dtype)) for _ in range(3))
    pool = cupy.get_default_memory_pool()
    with dg.Context(alone) as context, dg.plan(a, b, out=out, comm=context) as plan:
        before = pool.total_bytes()
        plan(a, b, out=out)
        executor, kernels = plan._cache.latest.executor, plan._cache.latest.executor.kernels
        assert pool.total_bytes() == before
        assert context._dispatcher.engine.workspace_bytes == executor.workspace_bytes < kernels.buffer_bytes + 256
        assert plan.stats.peak_workspace_bytes <= 32 << 20
    assert (exact(out.get()) == 1024).all()


@pytest.mark.parametrize("dtype", [BF16, np.float32, np.int8, E4M3])
@pytest.mark.parametrize("limit", [None, 24 << 20])
def test_large_misaligned_operands(world, limit_memory, alone, dtype, limit):
    limit_memory(limit)
    m, n, k = 1901, 1895, 1903
    a, b = (np.random.default_rng(count).integers(-1, 2, count).astype(dtype) for count in (m * k + 1, k * n))
    options = dg.MatmulOptions(
        type_a=dtype, type_b=dtype, compute_type="32f_fast_tf32" if dtype is np.float32 else None
    )
    d = to_host(dg.matmul(world.put(a)[1:].reshape(m, k), world.put(b).reshape(k, n), alpha=2, options=options))
    world.equal(d, 2 * exact(a[1:]).reshape(m, k) @ exact(b).reshape(k, n))


@pytest.mark.parametrize("algo", ["default", "autotune"])
def test_a_batch_of_large_int8_matrices(world, cupy, alone, algo, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    a, b = (world.put(each) for each in np.random.default_rng(0).integers(-128, 128, (2, 17, 1104, 80), np.int8))
    d = dg.matmul(a, b, options=dg.MatmulOptions(transpose_b=True, algo=algo))
    assert (d == a.astype(float) @ b.astype(float).swapaxes(1, 2)).all()


def test_every_algorithm_is_right_or_clearly_missing(world, alone):
    a, b = np.random.default_rng(0).integers(-30, 30, (2, 256, 256)).astype(np.float32)
    a[0, 0], b[0] = 1024.5, 1  # which TF32 would round
    missing = []
    for algo in set(dg.GemmAlgo) - {"autotune"}:
        try:
            world.equal(dg.matmul(world.put(a), world.put(b), options=dg.MatmulOptions(algo=algo)), exact(a) @ exact(b))
        except dg.UnsupportedError as error:
            assert "candidate" in str(error)
            missing.append(algo)
    assert not {"default", "default_tensor_op", "algo0", "algo1", "algo0_tensor_op"} & set(missing)
    tiny = world.put(np.ones((1, 1), complex))
    world.refuses(dg.UnsupportedError, "offers only", dg.matmul, tiny, tiny, options=dg.MatmulOptions(algo="algo17"))


@pytest.mark.parametrize("cap", [0, 4096])
def test_the_workspace_cap_is_honoured(world, alone, cap):
    a = world.put(np.ones((64, 65536), np.float16))
    options = dg.MatmulOptions(transpose_b=True, type_d="float32", max_workspace_bytes=cap)
    with dg.plan(a, a, options=options) as plan:
        world.equal(plan(a, a), 65536)
        assert plan.stats.peak_workspace_bytes <= cap


def test_autotune_remembers_its_choice(world, tmp_path, monkeypatch):
    folder = world.gather(tmp_path)[0]
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 384, 384)).astype(np.float16)

    def notes():
        with dg.plan(world.put(a), world.put(b), options=dg.MatmulOptions(algo="autotune"), split="m") as plan:
            world.equal(plan(world.put(a), world.put(b)), exact(a) @ exact(b))
            return " ".join(world.gather(plan.explain()))

    assert "autotune timed" in notes()
    assert "autotune timed" not in notes()
    for entry in folder.rglob("*.json") if world.rank == 0 else ():
        entry.write_text('{"format": ')
    world.gather(None)
    assert "autotune timed" in notes()
    assert "from the cache" in notes()


def test_a_type_that_the_card_lacks_is_widened_or_refused(world, alone, monkeypatch):
    engine = world.context._dispatcher.engine
    assert dg.capabilities() == engine.capabilities and engine.capabilities.peak_tflops > 0
    volta = typical_card((7, 0))
    monkeypatch.setattr(engine, "_card", engine._card._replace(spec=volta))
    values = np.random.default_rng(0).integers(-4, 5, (9, 9))
    for dtype in (E4M3, BF16, np.int8):
        a = world.put(values, dtype)
        with dg.plan(a, a, options=dg.MatmulOptions(type_a=dtype, type_b=dtype)) as plan:
            world.equal(plan(a, a), values @ values)
            assert f"{np.dtype(dtype).name} is widened exactly" in plan.explain()
    a, tf32 = world.put(values, np.float32), dg.MatmulOptions(compute_type="32f_fast_tf32")
    world.refuses(dg.UnsupportedError, r"compute capability 8\.0", dg.plan, a, a, options=tf32)


@pytest.mark.mpi(min_size=8)
def test_idle_nccl_communicators_are_freed_and_made_again(world, monkeypatch):
    if world.context.transport != "nccl":
        pytest.skip("needs NCCL")
    monkeypatch.setattr("distgemm.comm.groups.IDLE_GROUPS_KEPT", 0)
    a, b = np.random.default_rng(0).integers(-99, 99, (2, 1024, 1024)).astype(float)
    held = []
    with dg.Context() as context:
        for rows in (2, 4, 2):
            with dg.plan(world.put(a), world.put(b), split={"m": rows, "k": world.size // rows}, comm=context) as plan:
                world.equal(plan(world.put(a), world.put(b)), a @ b)
            held.append(set(context._dispatcher.planner.transport._communicators))
            del plan
            gc.collect()
    assert held[0] == held[2] and held[0] - held[1]


def test_device_arrays_are_refused_by_the_cpu_back_end(world):
    with dg.Context(backend="cpu", transport="mpi") as context:
        world.refuses(dg.ArgumentError, "on a GPU", dg.matmul, world.put(np.eye(2)), np.eye(2), comm=context)


def test_arrays_known_only_by_a_protocol(world, cupy):
    class ByInterface:
        def __init__(self, array):
            self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    class ByDlpack:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    a, out = np.arange(12.0).reshape(3, 4), world.put(poisoned((3, 3), float))
    wrapped = ByInterface(out)
    assert dg.matmul(ByDlpack(world.put(a)), ByInterface(world.put(a).T), out=wrapped) is wrapped
    world.equal(out, a @ a.T)
    assert isinstance(dg.matmul(ByDlpack(world.put(a)), a.T), cupy.ndarray)


def test_the_current_torch_stream_is_followed(world, cupy, delay, alone):
    torch = pytest.importorskip("torch")
    a, b, stream = torch.zeros(64, 64, device="cuda"), torch.ones(64, 64, device="cuda"), torch.cuda.Stream()
    with dg.plan(a, b, options=QUEUED) as plan, torch.cuda.stream(stream):
        plan(a, b)
        with cupy.cuda.Stream.from_external(stream):
            delay()
        a.fill_(1)
        assert (plan(a, b) == 64).all()
        x, y = torch.zeros(64, 64).pin_memory(), torch.ones(64, 64)
        dg.matmul(x, y)
        with cupy.cuda.Stream.from_external(stream):
            delay()
        x.copy_(a, non_blocking=True)
        assert (dg.matmul(x, y) == 64).all()


def test_phases_are_named_for_a_profiler(world, cupy, monkeypatch):
    names, push = [], cupy.cuda.nvtx.RangePush
    monkeypatch.setenv("NVTX_INJECTION64_PATH", "")
    monkeypatch.setattr(cupy.cuda.nvtx, "RangePush", lambda name: (names.append(name), push(name)))
    a = np.ones((32, 32))
    with dg.Context() as context:
        world.equal(dg.plan(a, a, split="m", comm=context)(a, a), 32)
    assert {"distgemm move a", "distgemm multiply", "distgemm move result"} <= set(names)


def test_jax_arrays(alone, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    values = np.random.default_rng(0).integers(-3, 4, (9, 9))
    for device, dtype in ((jax.devices()[0], np.float32), (jax.devices()[0], BF16), (jax.devices("cpu")[0], BF16)):
        a = jax.device_put(values.astype(dtype), device)
        d = dg.matmul(a, a)
        assert isinstance(d, jax.Array) and (d.dtype, d.device) == (dtype, device)
        np.testing.assert_array_equal(exact(np.asarray(d)), values @ values)


def test_an_interrupted_call_leaves_no_thread_on_the_callers_arrays(alone, monkeypatch):
    from distgemm.backends.cuda.driver import is_in_use

    a, b = np.ones((8192, 4096)), np.ones((4096, 2))
    with dg.Context(alone) as context, dg.plan(a, b, comm=context) as plan:
        link = context._dispatcher.engine._link
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(link, "_finish", lambda work: signal.raise_signal(signal.SIGINT))
            plan(a, b)
        assert link._uploaders.working and all(future.done() for future in link._uploaders.working)
        assert (plan(a, b) == 4096).all() and is_in_use(context.device)
