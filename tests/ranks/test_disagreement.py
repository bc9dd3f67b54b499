"""Ranks and threads that do not make the same call, or whose memory is shared."""

import gc
import mmap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.memory import to_host

import distgemm as dg

pytestmark = pytest.mark.mpi(min_size=2)
A, B = np.random.default_rng(0).integers(-9, 10, (2, 12, 12)).astype(float)
ON_CPU = {"backend": "cpu", "transport": "mpi"}


def test_every_blocking_call_checks_its_replicas(world):
    same, own = world.put(A), world.put(A + world.is_last)
    for call in (
        lambda a: dg.matmul(a, same),
        lambda a: dg.matmul(same, same, a),
        lambda a: dg.matmul(same, same, bias=a[0]),
        lambda a: dg.gemm(dg.GemmDesc(12, 12, 12), same, a, same.copy()),
        lambda a: dg.redistribute(a, dg.Replicated(), dg.Sharded(0)),
    ):
        call(same)
        world.refuses(dg.ArgumentError, f"is Replicated, but its data on rank {world.size - 1} differs", call, own)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.complex64, np.float16])
def test_replicas_may_differ_by_rounding_except_in_a_plans_first_call(world, dtype):
    same, own = world.put(A, dtype), world.put(A * (1 + world.is_last * 2 * np.finfo(dtype).eps), dtype)
    for _ in range(2):
        np.testing.assert_allclose(to_host(dg.matmul(own, same)), A @ A, atol=2000 * np.finfo(dtype).eps)
    with dg.plan(same, same) as plan:
        world.refuses(dg.ArgumentError, "differs", plan, own, same)
        world.equal(plan(same, same), A @ A)
        plan(own, same)


@pytest.mark.parametrize(
    ("shape", "places"),
    [
        ((1000, 1000), lambda i: (i[:-1], i[:-1] + 1)),
        ((1000, 1000), lambda i: (i, (i + 377) % 1000)),
        ((1000, 1000), lambda i: (613, i)),
        ((1000, 1000), lambda i: (i, 613)),
        ((3001, 3001), lambda i: (i[1:], i[1:] - 1)),
        ((40, 50, 50), lambda i: (17, i, i)),
    ],
)
def test_replicas_that_differ_along_one_line(world, shape, places):
    a = np.zeros(shape, np.float32, order="CF"[world.rank % 2])
    a[places(np.arange(shape[-1]))] = world.rank + 1
    world.refuses(dg.ArgumentError, "a is Replicated", dg.matmul, world.put(a), np.ones((shape[-1], 1), np.float32))


def test_equal_replicas_pass_however_they_lie(world):
    a = np.random.default_rng(1).integers(-9, 10, (3, 70, 90)).astype(float)
    mine = [a, np.asfortranarray(a), a[::-1, :, ::-1].copy()[::-1, :, ::-1]][world.rank % 3]
    world.equal(dg.matmul(mine, a[0].T), a @ a[0].T)


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize("name", ["a_scale", "b_scale", "d_scale", "alpha", "beta"])
def test_scalars_are_compared_in_every_call(world, name, reproducible):
    options = dg.MatmulOptions(reproducible=reproducible)
    with dg.plan(A, B, A, options=options, **{name: 2}) as plan:
        for call in (plan, lambda *arrays, **scalar: dg.matmul(*arrays, options=options, **scalar)):
            call(A, B, A, **{name: 2})
            world.refuses(dg.ArgumentError, "the ranks disagree", call, A, B, A, **{name: 2 + world.is_last})


def test_an_unset_beta_beside_a_stated_one(world):
    world.equal(dg.matmul(A, B, beta=None if world.is_last else 0), A @ B)
    world.equal(dg.matmul(A, B, A, beta=None if world.is_last else 1), A @ B + A)
    world.equal(dg.matmul(A, B, None if world.rank else A, c_layout=dg.Root()), A @ B + A)
    world.refuses(dg.ArgumentError, "disagree on beta", dg.matmul, A, B, A, beta=None if world.is_last else 0)
    world.refuses(dg.ArgumentError, "disagree on beta", dg.matmul, A, B, beta=None if world.is_last else 2)


def test_unlike_calls_leave_nothing_behind(world):
    with dg.Context(**ON_CPU) as context:
        world.refuses(dg.ArgumentError, "the call", dg.plan if world.is_last else dg.matmul, A, B, comm=context)
        with dg.plan(A, B, comm=context) as first, dg.plan(B, A, comm=context) as second:
            world.refuses(dg.ArgumentError, "the call", first if world.is_last else second, A, B)
            world.equal(first(A, B), A @ B)


def test_one_ranks_strides_change_under_a_box_result(world):
    rows = np.array_split(np.arange(12), world.size)[world.rank]
    box = dg.Box((12, 12), (rows[0], 0), (len(rows), 12))
    with dg.plan(A, B, out_layout=box) as plan:
        for a in (A, np.asfortranarray(A) if world.rank == 1 else A, A):
            world.equal(plan(a, B), (A @ B)[rows])


def test_a_rank_whose_call_stays_the_same_finds_each_plan(world, monkeypatch):
    """The others' calls alternate, so that its own belongs to two plans."""
    roots = dict.fromkeys(("a_layout", "b_layout", "out_layout"), dg.Root())
    for is_planned in (False, True):
        for rows in (5, 7):
            result = dg.matmul(*((None, None) if world.rank else (A[:rows], B)), **roots)
            assert result is None if world.rank else (result == A[:rows] @ B).all()
        if not is_planned:
            monkeypatch.setattr(type(world.context._dispatcher.planner), "compile", None)


@pytest.fixture
def shared_file(world, tmp_path):
    path = world.gather(tmp_path / "x")[0]
    if world.rank == 0:
        B.tofile(path)
    world.gather(None)
    return path


@pytest.mark.parametrize("way", ["one map", "two maps", "mmap"])
def test_an_output_that_another_rank_reads(world, shared_file, way):
    x = written = np.memmap(shared_file, float, "r+", shape=B.shape)
    if way == "two maps":
        x = np.memmap(shared_file, float, "r", shape=B.shape)
    elif way == "mmap":
        with open(shared_file, "r+b") as file:
            x = written = np.frombuffer(mmap.mmap(file.fileno(), 0)).reshape(B.shape)
    own, rows = np.array_split(written, world.size)[world.rank], dg.Sharded("m")
    dg.matmul(A, B, out=own.copy(), out_layout=rows)  # so that the plan is cached
    world.refuses(
        dg.ArgumentError, "out on rank 0 and b on rank 1 map the same", dg.matmul, A, x, out=own, out_layout=rows
    )
    np.testing.assert_array_equal(x, B)
    world.gather(None)
    dg.matmul(own, A, out=own, a_layout=rows, out_layout=rows)
    world.gather(None)
    np.testing.assert_array_equal(x, B @ A)


def test_an_output_in_a_shared_mpi_window(world):
    from mpi4py import MPI

    window = MPI.Win.Allocate_shared(B.nbytes * (world.rank == 0), comm=world.comm)
    out = np.frombuffer(window.Shared_query(0)[0], float, B.size).reshape(B.shape)
    world.refuses(dg.ArgumentError, "would overwrite each other", dg.matmul, A, B, out=out)
    window.Free()


@pytest.mark.mpi
def test_an_input_and_the_output_in_two_maps_of_one_file(world, tmp_path, limit_memory):
    from mpi4py import MPI

    values = np.random.default_rng(2).integers(-9, 10, (400, 400)).astype(np.float16)
    values.tofile(tmp_path / "x")
    x, out = (np.memmap(tmp_path / "x", np.float16, mode, shape=values.shape) for mode in ("r", "r+"))
    with dg.Context(MPI.COMM_SELF, memory_limit=900_000, **ON_CPU) as context:
        dg.matmul(np.eye(400, dtype=np.float16)[::-1], x, out=out, comm=context)
    np.testing.assert_array_equal(out, values[::-1])


def test_calls_of_two_threads_on_one_context(world):
    """Odd ranks start their threads in the other order, so that the first calls are paired wrongly."""
    started, keywords = threading.Barrier(2), {"a_layout": dg.Sharded("k"), "b_layout": dg.Sharded("k")}

    def work(factor):
        started.wait()
        time.sleep(0.01 * world.rank + 0.003 * ((factor + world.rank) % 2))
        with pytest.raises(dg.ArgumentError, match="give each thread a Context"):
            for _ in range(200):
                result = dg.matmul(np.full((1, 3), float(factor)), np.ones((3, 1)), **keywords, comm=context)
                assert result == 3 * factor * world.size

    with dg.Context(**ON_CPU) as context, ThreadPoolExecutor(2) as threads:
        if world.is_last:
            time.sleep(0.2)  # meanwhile both of the other ranks' threads have called
        list(threads.map(work, (1, 2)))


def test_threads_that_take_turns_or_have_a_context_each(world):
    def work(context, factor):
        for _ in range(10):
            world.equal(dg.matmul(A * factor, B, split="k", comm=context), A @ B * factor)

    with dg.Context(**ON_CPU) as first, dg.Context(**ON_CPU) as second, ThreadPoolExecutor(2) as threads:
        list(threads.map(work, (first, second), (1, 2)))
        work(first, 3) if world.rank else threads.submit(work, first, 3).result()


def test_a_context_that_is_dropped_unclosed():
    with pytest.warns(ResourceWarning, match="unclosed"):
        dg.matmul(A, B, comm=dg.Context(**ON_CPU))
        gc.collect()
