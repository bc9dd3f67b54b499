"""Bad input raises one clear error on every rank, writes nothing, and leaves the context usable."""

import numpy as np
import pytest

import distgemm as dg
from distgemm import ArgumentError, GemmDesc, MatmulOptions, Sharded, UnsupportedError

pytestmark = pytest.mark.mpi
SQUARE = np.ones((4, 4))


def read_only(array):
    array.flags.writeable = False
    return array


EVERYWHERE = [
    ({"b": np.ones((3, 4))}, ArgumentError, "k is 4 in a but 3 in b"),
    ({"a": np.ones((2, 4, 4)), "b": np.ones((3, 4, 4))}, ArgumentError, "batch axes"),
    ({"a": np.ones(())}, ArgumentError, "one or more"),
    ({"a": None}, ArgumentError, "a: every rank passed None"),
    ({"a": np.ones((4, 4), np.int64)}, UnsupportedError, "a: .*int64.*float64"),
    ({"a": np.ones((4, 4), np.int32)}, UnsupportedError, "a is int32"),
    ({"b": np.ones((4, 4), np.uint8)}, UnsupportedError, "uint8"),
    ({"b": np.full((4, 4), None)}, UnsupportedError, "object"),
    ({"a": np.ma.ones((4, 4))}, UnsupportedError, "mask"),
    ({"c": np.ones((4, 3))}, ArgumentError, r"c: it is \(4, 3\)"),
    ({"c": SQUARE * 1j}, ArgumentError, "c: it is complex128"),
    ({"alpha": 1j}, ArgumentError, "alpha is 1j"),
    ({"alpha": 1e-200, "a_scale": 1e-200}, ArgumentError, "alpha times a_scale"),
    ({"out": np.lib.stride_tricks.as_strided(np.zeros(4, ">f8"), (4, 4), (0, 8))}, ArgumentError, "out: "),
    ({"beta": 2}, ArgumentError, "no rank passed c"),
    ({"bias": np.ones(3)}, ArgumentError, "bias.*length n = 4"),
    ({"a_scale": np.ones(3)}, ArgumentError, "a_scale.*m = 4"),
    ({"a_layout": Sharded("n")}, ArgumentError, "a: .*axis that this array lacks"),
    ({"a_layout": Sharded("batch")}, ArgumentError, "lacks"),
    ({"out_layout": Sharded(2)}, ArgumentError, "out: .*has 2 axes"),
    ({"out_layout": Sharded("m", [1] * 9)}, ArgumentError, "sizes"),
    ({"out_layout": dg.Root(9)}, ArgumentError, "rank 9"),
    ({"a_layout": dg.BlockCyclic((3, 3), (1, 1))}, ArgumentError, "needs 9 ranks"),
    ({"split": {"m": 3, "k": 3}}, ArgumentError, "needs 9 ranks"),
    ({"options": MatmulOptions(type_d="float32")}, ArgumentError, "type_d is float32, but `out` is float64"),
    ({"options": MatmulOptions(epilog="relu_bias")}, ArgumentError, "no bias"),
    ({"options": MatmulOptions(epilog="relu"), "out_layout": dg.Partial()}, UnsupportedError, "whole sum"),
]
ON_THE_LAST_RANK = [
    ({"a": "text"}, "a: it is a str"),
    ({"a": SQUARE.astype(np.float32)}, "disagree on the type"),
    ({"b": None}, "passed None"),
    ({"alpha": "two"}, "alpha must be a number"),
    ({"alpha": 10**400}, "alpha must be a number"),
    ({"alpha": -2}, "disagree on alpha"),
    ({"split": "q"}, "split is 'q'"),
    ({"split": "k"}, "disagree on split"),
    ({"options": MatmulOptions(transpose_a=True)}, "disagree on options.transpose_a"),
    ({"options": {"transpose_a": True}}, "pass a MatmulOptions"),
    ({"b_layout": "sharded"}, "b_layout is 'sharded'"),
    ({"b_layout": dg.Partial()}, "b: the ranks disagree on the layout"),
    ({"out": read_only(np.ones((4, 4)))}, "read-only"),
    ({"out": np.ones((4, 5))}, r"out: rank \d passed shape \(4, 5\)"),
    ({"stream": "fast"}, "stream"),
]


def refused_without_harm(world, kind, pattern, keywords):
    out = np.full((4, 4), 9.0)
    world.refuses(kind, pattern, dg.matmul, **{"a": SQUARE, "b": SQUARE, "out": out, **keywords})
    world.equal(out, 9)


def test_the_same_mistake_on_every_rank(world):
    for keywords, kind, pattern in EVERYWHERE:
        refused_without_harm(world, kind, pattern, keywords)
    world.equal(dg.matmul(SQUARE, SQUARE), 4)


@pytest.mark.mpi(min_size=2)
def test_a_mistake_on_one_rank(world):
    for keywords, pattern in ON_THE_LAST_RANK:
        refused_without_harm(
            world, ArgumentError, f"(?=.*rank {world.size - 1})(?=.*{pattern})", keywords if world.is_last else {}
        )
    world.equal(dg.matmul(SQUARE, SQUARE), 4)


def test_descriptors_that_do_not_fit(world):
    flat, c = np.ones(16), np.full(16, 9.0)
    for fields, pattern in [
        ({"lda": 3}, "a: lda is 3.*at least 4"),
        ({"b_offset": 1}, "b: the buffer has 16 elements.*need 17"),
        ({"ldc": 5}, "the buffer has 16 elements.*need 19"),
        ({"a_offset": -1}, "a_offset must be at least 0"),
        ({"b_stride": 1.5}, "b_stride must be an integer"),
    ]:
        world.refuses(
            ArgumentError, pattern, dg.gemm, GemmDesc(4, 4, 4, **fields if world.is_last else {}), flat, flat, c
        )
    desc = GemmDesc(4, 4, 4)
    world.refuses(
        ArgumentError, "transposes come from", dg.gemm, desc, flat, flat, c, options=MatmulOptions(transpose_b=True)
    )
    world.refuses(ArgumentError, "not a flat buffer", dg.gemm, desc, np.ones((8, 8))[:, :4], flat, c)
    world.refuses(ArgumentError, "pass a GemmDesc", dg.gemm, (4, 4, 4), flat, flat, c)
    world.refuses(ArgumentError, "neither c nor d", dg.gemm, desc, flat, flat, None)
    if world.size > 1:
        mine, root = (flat, flat, c) if world.rank == 0 else (None,) * 3, dg.Root()
        layouts = {"a_layout": root, "b_layout": root, "out_layout": root}
        world.refuses(
            ArgumentError, "disagree on the descriptor", dg.gemm, GemmDesc(4, 4, 4 - world.rank % 2), *mine, **layouts
        )
    world.equal(c, 9)


@pytest.mark.mpi(min_size=2)
def test_pieces_that_do_not_fit_their_layout(world):
    last, rows = world.size - 1, 2 * world.size

    def refused(pattern, a, layout):
        world.refuses(ArgumentError, pattern, dg.matmul, a, SQUARE, a_layout=layout)

    stripe = np.ones((2, 4))
    refused(f"rank {last - 1} and rank {last} overlap", stripe, dg.Box((rows, 4), (2 * world.rank - world.is_last, 0)))
    refused(rf"hole.*\({rows - 1}, 0\).*rank {last}", stripe[world.is_last :], dg.Box((rows, 4), (2 * world.rank, 0)))
    refused(f"rank {last}'s Box.*does not lie inside", stripe, dg.Box((rows, 4), (2 * world.rank, int(world.is_last))))
    refused(rf"rank {last} passed shape \(2, 3\)", stripe[:, world.is_last :], Sharded("m"))
    refused(
        r"rank 0 passed shape \(2, 4\) where \(3, 4\)",
        stripe,
        dg.BlockCyclic((world.size, 1), (3, 3)) if world.size == 2 else Sharded(0, [3] + [2] * last),
    )
    refused("rank 1 passed an array.*must pass None", SQUARE, dg.Root())
    world.refuses(ArgumentError, "needs `shape`", dg.matmul, SQUARE, SQUARE, out_layout=dg.Box((4, 4), (0, 0)))
    world.refuses(ArgumentError, "lacks", dg.redistribute, stripe, Sharded("m"), dg.Replicated())


def test_contexts_that_cannot_be_opened(world):
    for keywords, pattern in [
        ({"backend": "tpu"}, "backend is 'tpu'"),
        ({"memory_limit": "lots"}, "memory_limit is 'lots'"),
        ({"timeout": -1}, "timeout is -1"),
        ({"machine": "no-such-file.json"}, "cannot read the machine file"),
    ]:
        world.refuses(ArgumentError, pattern, dg.Context, **keywords if world.is_last else {})
    world.refuses(UnsupportedError, "needs the cuda back end", dg.Context, backend="cpu", transport="nccl")


def test_ranks_may_map_one_file_but_not_the_same_part(world, tmp_path):
    path = world.gather(str(tmp_path / "d.npy"))[0]
    if world.rank == 0:
        np.save(path, np.full((4, 4), 7.0))
    world.gather(None)
    d = np.load(path, mmap_mode="r+")
    if world.size > 1:
        world.refuses(ArgumentError, "rank 0, rank 1 map the same part", dg.matmul, SQUARE, SQUARE, d, out=d, split="k")
    mine = np.array_split(d, world.size, axis=1)[world.rank]
    dg.matmul(SQUARE, SQUARE, mine, out=mine, out_layout=Sharded("n"), split="k")
    world.gather(None)
    world.equal(d, 11)


def test_a_result_beyond_any_memory_is_refused_before_planning(world):
    a = np.broadcast_to(np.float16(1), (10**8, 8))
    world.refuses(dg.MemoryLimitError, "no memory for a result", dg.matmul, a, a.T)


def test_a_plan_that_one_rank_has_closed(world):
    with dg.plan(SQUARE, SQUARE) as plan:
        if world.is_last:
            plan.close()
        world.refuses(ArgumentError, "the plan is closed", plan, SQUARE, SQUARE)


def test_redistribute_names_its_own_arguments(world):
    world.refuses(ArgumentError, "dst is 0", dg.redistribute, SQUARE, Sharded(0), 0)
    records = np.ones((2, 2), [("x", "f4")])
    world.refuses(UnsupportedError, "cannot be moved", dg.redistribute, records, Sharded(0), dg.Replicated())
