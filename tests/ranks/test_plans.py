"""Plans, their figures, and contexts."""

import gc
import re
import tracemalloc
import weakref
from collections import Counter

import numpy as np
import pytest
from support.memory import poisoned
from support.pieces import piece
from support.scenarios import BF16, Scenario

import distgemm as dg
from distgemm.ir.operations import Exchange

pytestmark = pytest.mark.mpi
A, B, C = (np.random.default_rng(0).integers(-999, 999, shape).astype(float) for shape in ((16, 24), (24, 8), (16, 8)))


def test_a_plan_is_reused_with_other_data_scalars_and_strides(world):
    a, b, c = map(world.put, (A, B, C))
    with dg.plan(a, b, c, alpha=3, split="k") as plan:
        world.equal(plan(a, b, c), 3 * A @ B + C)
        world.equal(plan(world.put(A + 1), b, c, alpha=2, beta=-1), 2 * (A + 1) @ B - C)
        world.equal(plan(world.put(A.T.copy()).T if world.is_last else a, b, c, alpha=1, beta=0), A @ B)
        world.equal(plan(a, b, c, alpha=0, out=c), C)
        world.refuses(dg.ArgumentError, "no rank passed c", plan, a, b)
        world.refuses(dg.ArgumentError, "the plan was made for", plan, a[: 16 - world.is_last], b, c)
    world.refuses(dg.ArgumentError, "closed", plan, a, b, c)


def test_a_plan_keeps_no_operand_and_writes_nothing():
    a, out = A.copy(), np.full((16, 8), 5.0)
    with dg.plan(a, B, out=out) as plan:
        assert (out == 5).all()
        plan(a, B, out=out)
        alive = weakref.ref(a), weakref.ref(out)
        del a, out
        gc.collect()
        assert not any(each() is not None for each in alive)


def test_a_plans_result_does_not_depend_on_passing_out(world):
    out = np.empty((16 * world.is_last, 8), np.float64)
    a, b = A.astype(np.float32), B.astype(np.float32)
    with dg.plan(a, b, out=out, bias=C[0], out_layout=dg.Sharded("m")) as plan:
        result = plan(a, b, bias=C[0])
        world.refuses(dg.ArgumentError, "bias is missing", plan, a, b)
    assert (result.shape, result.dtype) == (out.shape, out.dtype)


@pytest.mark.mpi(min_size=2)
def test_a_plan_with_empty_pieces(world):
    scale, first = np.array(2.0), world.rank == 0
    with dg.plan(A if first else None if world.is_last else A[:0], B, a_layout=dg.Sharded(0), a_scale=scale) as plan:
        scale[...] = 3
        world.equal(plan(A if first else None, B), 2 * A @ B)
        world.refuses(dg.ArgumentError, "was None when", plan, A if first or world.is_last else None, B)


def test_a_planned_gemm_and_its_offsets(world):
    count = world.size
    desc = dg.GemmDesc(2, 2, 2, a_offset=3, lda=5, a_stride=11, b_stride=0, batch_count=count, alpha=2)
    a, b, c = world.put(np.arange(11.0 * count)), world.put([1, 0, 0, 1]), world.put(poisoned([4 * count], float))
    with dg.plan_gemm(desc, a, b, c, split="batch") as plan:
        world.equal(plan(a, b, c), [2 * (11 * i + j) for i in range(count) for j in (3, 4, 8, 9)])
        text = plan.explain()
    assert f"rank {count - 1}: batch {count - 1}:{count}" in text
    assert f"A  offset {3 + 11 * (count - 1)}  shape (1, 2, 2)  strides ({11 * (count > 1)}, 5, 1)" in text


def test_a_change_on_one_rank_is_seen_by_all(world):
    for extra in (0, 1, 0):
        rows = [2] * (world.size - 1) + [2 + extra]
        whole = np.arange(24.0 * sum(rows)).reshape(-1, 24)
        mine = world.put(whole[2 * world.rank :][: rows[world.rank]])
        world.equal(dg.matmul(mine, world.put(B), a_layout=dg.Sharded("m")), whole @ B)


def test_where_a_sharded_result_gets_its_sizes(world):
    rows = dg.Sharded("m")
    first, last = (slice(0, 16 * each) for each in (world.rank == 0, world.is_last))
    assert dg.matmul(A, B, out_layout=rows).shape[0] == len(np.array_split(A, world.size)[world.rank])
    world.equal(dg.matmul(A[first], B, a_layout=rows, out_layout=rows), (A @ B)[first])
    world.equal(dg.matmul(A[first], B, C[last], a_layout=rows, out_layout=rows), (A @ B + C)[last])
    transposed = dg.MatmulOptions(transpose_a=True)
    world.equal(dg.matmul(A.T[:, last], B, a_layout=rows, out_layout=dg.Sharded(-2), options=transposed), (A @ B)[last])


def test_the_result_is_of_the_roots_kind(world):
    result = dg.matmul(world.put(A) if world.is_last else None, B, a_layout=dg.Root(world.size - 1))
    assert type(result) is type(world.put(A))
    world.equal(result, A @ B)


def test_arrays_in_odd_memory(world, tmp_path):
    records = np.zeros(A.shape, [("flag", "u1"), ("value", "f8")])
    records["value"] = A
    np.save(tmp_path / "b.npy", B.astype(">f8"))
    out = np.lib.format.open_memmap(tmp_path / "d.npy", "w+", ">f8", C.shape)
    assert (
        dg.matmul(records["value"], np.load(tmp_path / "b.npy", mmap_mode="r"), np.broadcast_to(C[0], C.shape), out=out)
        is out
    )
    world.equal(out, A @ B + C[0])


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(
    ("keywords", "collectives"),
    [
        ({"split": "m"}, ["all_gather"]),
        ({"split": "k"}, ["all_reduce"]),
        ({"split": "k", "out_layout": dg.Sharded("n")}, ["reduce_scatter"]),
        ({"split": "k", "out_layout": dg.Root(1)}, ["reduce"]),
        ({"split": "k", "out_layout": dg.Partial()}, []),
        ({"split": "m", "out_layout": dg.Root()}, ["send_recv"]),
        ({"split": "m", "out_layout": dg.Sharded("m"), "b_layout": dg.Root()}, ["broadcast"]),
    ],
)
def test_native_collectives_serve_their_patterns(world, keywords, collectives):
    b = None if "b_layout" in keywords and world.rank else B
    with dg.plan(A, b, **keywords) as plan:
        assert plan.stats.collectives == collectives
        assert plan.stats.split[keywords["split"]] == world.size


@pytest.mark.parametrize("seed", range(200, 208))
def test_predicted_bytes_are_those_counted_at_the_transport(world, monkeypatch, force_steps, seed):
    force_steps([1, 1 + seed % 2, 1, 1 + seed % 3], overlap=False)
    transport, counted = world.context._dispatcher.planner.transport, Counter()
    bind = transport.bind

    def arriving(transfer):
        if isinstance(transfer, Exchange):
            return sum(ref.nbytes for _, ref in transfer.receives)
        members, size = len(transfer.members), transfer.receive.nbytes if transfer.receive else 0
        if transfer.kind == "all_reduce":
            return 2 * (members - 1) * transfer.receive.view.size // members * transfer.receive.type.size
        return {"all_gather": size - size // members, "reduce_scatter": size * (members - 1)}.get(transfer.kind, size)

    def counting(transfer, queue):
        launch = bind(transfer, queue)
        return lambda frame: (counted.update(bytes=arriving(transfer)), launch(frame))

    monkeypatch.setattr(transport, "bind", counting)
    keywords, _ = Scenario(seed, world.size).arguments(world.rank)
    with dg.plan(**keywords) as plan:
        plan(**{name: keywords.get(name) for name in ("a", "b", "c", "out", "bias", "a_scale", "b_scale")})
        assert plan.stats.bytes_received == max(world.gather(counted["bytes"]))


@pytest.mark.parametrize(("dtype", "limit"), [(np.float64, 600_000), (BF16, 400_000), (np.float64, None)])
def test_measured_memory_stays_within_the_prediction_and_the_limit(world, limit_memory, monkeypatch, dtype, limit):
    limit_memory(limit)
    random, engine = np.random.default_rng(0), world.context._dispatcher.engine
    a, b = random.integers(-2, 3, (2, 300, 300)).astype(np.float32)
    cyclic, rows = dg.BlockCyclic((1, world.size), (16, 16)), dg.Sharded(0)
    mine = (
        piece(a, cyclic, world.rank, world.size).astype(dtype),
        piece(b, rows, world.rank, world.size).astype(dtype),
    )
    out, allocated = poisoned(a.shape, dtype), []
    engine.release()
    if world.on_gpu:
        from cupy.cuda import runtime

        malloc = runtime.malloc
        monkeypatch.setattr(runtime, "malloc", lambda nbytes: (allocated.append(nbytes), malloc(nbytes))[1])
    with dg.plan(*mine, out=out, alpha=2, a_layout=cyclic, b_layout=rows) as plan:
        tracemalloc.start()
        plan(*mine, out=out)
        on_host = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        interpreter = 100_000  # Python's own objects, and NumPy's casting buffers
        measured = sum(allocated) if world.on_gpu else on_host - interpreter
        assert measured <= plan.stats.peak_workspace_bytes <= (limit or np.inf)
        assert measured + interpreter >= engine.workspace_bytes  # so the measurement saw the workspace
    world.equal(out, (2 * a @ b).astype(dtype).astype(float))


def stated_need(limit_memory, limit, function, *arguments, **keywords):
    limit_memory(limit)
    with pytest.raises(dg.MemoryLimitError, match=f"limit is {limit} bytes") as caught:
        function(*arguments, **keywords)
    return int(re.search(r"needs (\d+)", str(caught.value))[1])


@pytest.mark.parametrize(("limit", "is_partial"), [(100, False), (600, False), (100, True)])
def test_an_emulated_product_fits_the_need_that_its_refusal_states(world, limit_memory, limit, is_partial):
    layout = dg.Partial() if is_partial else dg.Replicated()
    keywords = {"a_layout": layout, "options": dg.MatmulOptions(compute_type="emulated"), "split": "m"}
    limit_memory(stated_need(limit_memory, limit, dg.matmul, A * 1j, B, **keywords))
    world.equal(dg.matmul(A * 1j, B, **keywords), A @ B * 1j * (world.size if is_partial else 1))


@pytest.mark.mpi(min_size=2)
def test_a_redistribution_fits_the_need_that_its_refusal_states(world, limit_memory, monkeypatch):
    for module in ("memory", "lower.redistribution"):
        monkeypatch.setattr(f"distgemm.compiler.{module}.MOST_STEPS", 4)
    whole = np.arange(400.0 * 400).reshape(400, 400)
    arguments = np.array_split(whole, world.size)[world.rank], dg.Sharded(0), dg.Sharded(1)
    limit_memory(stated_need(limit_memory, 100, dg.redistribute, *arguments))
    world.equal(dg.redistribute(*arguments), np.array_split(whole, world.size, 1)[world.rank])


def test_a_batch_sharded_in_and_out_moves_nothing(world):
    batch, count = dg.Sharded("batch"), 5 * (world.rank % 3 == 0)
    a = np.arange(count * 16.0 * 24).reshape(count, 16, 24) + world.rank
    with dg.plan(a, B, a_layout=batch, out_layout=batch) as plan:
        world.equal(plan(a, B), a @ B)
        assert (plan.stats.bytes_received, plan.stats.collectives) == (0, [])


def test_sub_communicators(world):
    half = world.comm.Split(world.rank % 2)
    world.equal(dg.matmul(A * (world.rank % 2 + 1), B, split="k", comm=half), A @ B * (world.rank % 2 + 1))
    half.Free()


def test_a_context_of_ones_own(world):
    with dg.Context(backend="cpu", transport="mpi", memory_limit="1MiB", check_replicas="always") as context:
        assert (context.backend, context.transport, context.device) == ("cpu", "mpi", None)
        world.equal(dg.matmul(A, B, comm=context), A @ B)
        if world.size > 1:
            world.refuses(dg.ArgumentError, "differs", dg.matmul, A + world.is_last, B, comm=context)
    world.refuses(dg.ArgumentError, "closed", dg.matmul, A, B, comm=context)


@pytest.mark.mpi(min_size=2)
def test_the_check_of_replicas_can_be_turned_off(world):
    with dg.Context(backend="cpu", transport="mpi", check_replicas="never") as context:
        world.equal(dg.matmul(A + world.rank, B, split={}, comm=context), A @ B)


def test_a_repeated_call_sees_every_change_in_its_arguments(world):
    a, b, c = (np.random.default_rng(seed).integers(-4, 5, (12, 12)).astype(float) for seed in range(3))
    x, y, z, out = map(world.put, (a, b, c, np.full((12, 12), np.nan)))
    with dg.plan(x, y, z, out=out, alpha=2, beta=3) as plan:
        for _ in range(2):
            for alpha, beta in ((2, 3), (5, -1), (1, 3), (0, 3), (2, 0)):
                world.equal(plan(x, y, z, out=out, alpha=alpha, beta=beta), alpha * a @ b + beta * c)
            world.equal(plan(x.T, y, z, out=out), 2 * a.T @ b + 3 * c)
            world.equal(plan(x, y, z), 2 * a @ b + 3 * c)
            as_c, as_a = world.put(c), world.put(a)
            world.equal(plan(x, y, as_c, out=as_c), 2 * a @ b + 3 * c)
            world.equal(plan(as_a, y, z, out=as_a), 2 * a @ b + 3 * c)
            world.refuses(dg.ArgumentError, "make another plan", plan, x[:5], y, z, out=out)
