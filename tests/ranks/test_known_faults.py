"""Small inputs, each standing for a kind of fault that distributed GEMMs are prone to."""

import re

import numpy as np
import pytest
from support.memory import to_host
from support.scenarios import BF16

import distgemm as dg

pytestmark = pytest.mark.mpi
ones = np.ones


def test_beta_zero_does_not_read_c(world):
    c = world.put(np.full((2, 2), np.nan))
    world.equal(dg.matmul(world.put(ones((2, 4))), world.put(ones((4, 2))), c, beta=0, out=c, split="k"), 4)


def test_alpha_zero_does_not_read_a_or_b(world):
    garbage = world.put(np.full((2, 2), np.inf if world.rank else np.nan))
    world.equal(dg.matmul(garbage, garbage, world.put(np.full((2, 2), 3.0)), alpha=0, beta=2), 6)


@pytest.mark.parametrize("split", ["auto", "k"])
def test_empty_k_still_applies_beta(world, split):
    c = world.put(np.full((2, 2), 3.0))
    world.equal(dg.matmul(world.put(ones((2, 0))), world.put(ones((0, 2))), c, beta=2, split=split), 6)


def test_beta_is_applied_once(world):
    c = world.put(np.full((2, 2), 3.0))
    world.equal(dg.matmul(world.put(ones((2, 1))), world.put(ones((1, 2))), c, beta=2, split="k"), 7)


def test_a_remainder_is_counted_once(world):
    a, b = world.shard(ones((4, 3)), 0), world.shard(ones((3, 4)), 0)
    world.equal(dg.matmul(a, b, a_layout=dg.Sharded(0), b_layout=dg.Sharded(0)), np.full((4, 4), 3))


def test_uneven_all_gather(world):
    a, b = world.put(np.arange(1.0, 16).reshape(5, 3)), world.put([[1, 0], [0, 1], [1, 1]])
    world.equal(dg.matmul(a, b, split="m"), [[4, 5], [10, 11], [16, 17], [22, 23], [28, 29]])


def test_complex_sum(world):
    a, b = world.put([[1 + 1j], [2]], complex), world.put([[1j], [3j]], complex)
    world.equal(dg.matmul(a, b, options=dg.MatmulOptions(conjugate_transpose_a=True), split="k"), [[1 + 7j]])


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(world):
    import cupy
    from mpi4py import MPI

    if world.rank == 0:
        a, b = cupy.ones((65536, 1), np.float16), cupy.ones((1, 32768), np.float16)
        out = cupy.zeros((65537, 32768), np.float16)
        dg.matmul(a, b, out=out[1:], comm=MPI.COMM_SELF)
        assert (out[0].max(), out[1:].min(), out[1:].max()) == (0, 1, 1)
        dg.matmul(a, b, out[1:], beta=2, d_scale=2.0, out=out[1:], comm=MPI.COMM_SELF)
        assert (out[0].max(), out[1:].min(), out[1:].max()) == (0, 6, 6)
        del out
        cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize("out_layout", [dg.Replicated(), dg.Root()])
def test_messages_beyond_the_count_limit_go_in_pieces(world, monkeypatch, out_layout):
    monkeypatch.setattr("distgemm.comm.mpi.MESSAGE_BYTES", 7 * 8)
    a, b = np.arange(25.0).reshape(5, 5), np.arange(25.0, 50).reshape(5, 5)
    result = dg.matmul(world.put(a), world.put(b), split="k", out_layout=out_layout)
    world.equal(world.gather(to_host(result))[0], a @ b)


@pytest.mark.parametrize("n", [1, 40])
def test_batch_above_65535(world, n):
    a = np.arange(70000, dtype=np.float32).reshape(-1, 1, 1)
    b = world.put(np.full((70000, 1, n), 2), np.float32)
    result = dg.matmul(world.put(a), b, split={}, out_layout=dg.Root())
    assert result is None if world.rank else np.array_equal(to_host(result), 2 * a * ones(n))


def test_no_silent_tf32(world):
    a, b = world.put(1024.5 * np.eye(128), np.float32), world.put(np.eye(128), np.float32)
    world.equal(dg.matmul(a, b), 1024.5 * np.eye(128))


@pytest.mark.parametrize(
    ("dtype", "a", "b", "due"), [(np.float16, [256, 256], [256, -256], 0), (BF16, [256, 1, -256, 0], [1] * 4, 1)]
)
def test_half_precision_partial_sums(world, dtype, a, b, due):
    world.equal(dg.matmul(world.put([a], dtype), world.put(np.transpose([b]), dtype), split="k"), due)


def test_output_is_an_input(world):
    a = world.put([[1, 2], [3, 4]])
    assert dg.matmul(a, a, out=a) is a
    world.equal(a, [[7, 10], [15, 22]])


@pytest.mark.parametrize("role", ["a", "b", "c", "bias"])
def test_output_overlaps_part_of_an_input(world, force_steps, role):
    force_steps([1, 2, 2, 1], overlap=False)
    memory = np.random.default_rng(5).integers(-99, 99, 200).astype(float)
    inputs = {
        "a": memory[100:136],
        "b": memory[120:156],
        "c": memory[140:176],
        "bias": memory[190:196],
        role: memory[3:39],
    }
    a, b, c = (inputs[x].reshape(6, 6) for x in "abc")
    due, shared = a @ b + c + inputs["bias"][:6], world.put(memory)
    given = {x: shared[3:39] if x == role else world.put(values) for x, values in inputs.items()}
    arrays = {x: array[:6] if x == "bias" else array.reshape(6, 6) for x, array in given.items()}
    world.equal(dg.matmul(**arrays, out=shared[:36].reshape(6, 6)), due)


def test_batches_may_not_race_on_one_output(world):
    a, c = world.put(ones(12)), world.put(ones(4))
    world.refuses(
        dg.ArgumentError, "overlaps itself", dg.gemm, dg.GemmDesc(2, 2, 2, batch_count=3, c_stride=0), a, a, c
    )


@pytest.mark.mpi(min_size=2)
def test_one_ranks_bad_argument(world):
    good, out = world.put(ones((4, 4))), world.put(np.full((4, 4), 5.0))
    world.equal(dg.matmul(good, good, out=out.copy()), 4)  # the others now find their plan in the cache
    a = world.put(ones((4, 3))) if world.rank == 1 else good
    world.refuses(dg.ArgumentError, r"a: rank 1 passed shape \(4, 3\) where \(4, 4\)", dg.matmul, a, good, out=out)
    world.equal(out, 5)
    world.equal(dg.matmul(good, good, out=out), 4)


@pytest.mark.mpi(min_size=2)
def test_replicas_that_differ(world):
    a, b = world.put(np.random.default_rng(world.rank).random((70, 90))), world.put(ones((90, 3)))
    for _ in range(2):
        world.refuses(dg.ArgumentError, r"a is Replicated.*a_layout=Sharded.*COMM_SELF", dg.matmul, a, b)


def test_a_limit_below_the_smallest_step(world, limit_memory):
    limit_memory(100)
    a, held = ones((64, 64), BF16), world.context._dispatcher.engine.workspace_bytes
    world.refuses(dg.MemoryLimitError, r"needs \d+ bytes.*limit is \d+ bytes", dg.matmul, a, a, split="k")
    assert world.context._dispatcher.engine.workspace_bytes == held


def test_the_stated_need_is_enough(world, limit_memory):
    a = ones((7, 7), np.int8)
    limit_memory(100)
    with pytest.raises(dg.MemoryLimitError, match="limit is 100 bytes") as caught:
        dg.matmul(a, a, split="k")
    limit_memory(int(re.search(r"needs (\d+)", str(caught.value))[1]))
    world.equal(dg.matmul(a, a, split="k"), 7)
