"""`split="tune"`. Where the winner matters, the trials' clock is replaced, so that nothing depends on speed."""

import re

import numpy as np
import pytest
from support.memory import to_host
from support.scenarios import Scenario

import distgemm as dg
from distgemm.runtime import tuning

pytestmark = pytest.mark.mpi
A, B, C = (np.random.default_rng(seed).integers(-99, 99, (96, 96)).astype(float) for seed in range(3))
ROWS = dict.fromkeys(("a_layout", "b_layout", "out_layout"), dg.Sharded(0))


@pytest.fixture(autouse=True)
def few_rounds(world, monkeypatch):
    if world.size > 3:
        pytest.skip("trials on ranks that share cores take long, and show nothing more")
    monkeypatch.setattr(tuning, "_MOST_ROUNDS", 2)


@pytest.fixture
def several_ranks(world):
    if world.size == 1:
        pytest.skip("one rank has nothing to choose from")


def timed(plan):
    return re.findall(r"timed [^:]+: grid (.*)", plan.explain())


def test_planning_touches_no_operand_and_c_is_added_once(world, several_ranks):
    a, b, c = (world.shard(each, 0) for each in (A, B, C))
    with dg.plan(a, b, c, out=c, beta=2, split="tune", **ROWS) as plan:
        world.equal(c, to_host(world.shard(C, 0)))
        world.equal(plan(a, b, c, out=c), to_host(world.shard(A @ B + 2 * C, 0)))
        assert len(timed(plan)) > 1 and world.gather(timed(plan)) == [timed(plan)] * world.size
    dg.matmul(a, b, c, out=c, beta=-1, split="tune", **ROWS)
    world.equal(c, to_host(world.shard(-2 * C, 0)))


def test_planning_reads_no_element(world, several_ranks, tmp_path):
    """Reading the mapping of an emptied file would end the process with SIGBUS."""
    a = np.memmap(tmp_path / f"a{world.rank}", float, "w+", shape=(96, 96))
    (tmp_path / f"a{world.rank}").write_bytes(b"")
    with dg.plan(a, a, split="tune") as plan:
        assert timed(plan)


def test_the_slowest_rank_decides_against_the_model(world, several_ranks, monkeypatch):
    bind_each, winner = tuning._bind_each, {}

    def bind_and_note(choices, target, bind):
        executors = bind_each(choices, target, bind)
        number = max(each for each in executors if choices[each].schedule.split != choices[0].schedule.split)
        winner.update(executor=executors[number], split=choices[number].schedule.split)
        return executors

    def seconds(tuner, executor, scratch):
        """All ranks but the last would vote against the winner."""
        return 2.0 if executor is winner["executor"] else 3.0 if world.is_last else 1.0

    monkeypatch.setattr(tuning, "_bind_each", bind_and_note)
    monkeypatch.setattr(tuning.Tuner, "_time", seconds)
    a, b = world.shard(A, 0), world.shard(B, 0)
    with dg.plan(a, b, split="tune", **ROWS) as plan:
        assert plan.stats.split == winner["split"] and "timed 2" in plan.explain()
        world.equal(plan(a, b), to_host(world.shard(A @ B, 0)))


def test_trials_fit_the_need_that_a_refusal_states(world, several_ranks, limit_memory, monkeypatch):
    a, b = world.shard(A, 0), world.shard(B, 0)
    limit_memory(40_000)
    with pytest.raises(dg.MemoryLimitError, match="scratch operands") as caught:
        dg.matmul(a, b, split="tune", **ROWS)
    limit_memory(need := int(re.search(r"needs (\d+)", str(caught.value))[1]))
    engine, reserved = world.context._dispatcher.engine, []
    monkeypatch.setattr(engine, "reserve", lambda n, reserve=engine.reserve: reserved.append(n) or reserve(n))
    world.equal(dg.matmul(a, b, split="tune", **ROWS), to_host(world.shard(A @ B, 0)))
    assert 2 * a.nbytes <= max(reserved) <= need


def test_reproducible_bits_survive_tuning(world):
    a, b = (np.random.default_rng(seed).standard_normal((60, 60)) for seed in (1, 2))
    options = dg.MatmulOptions(reproducible=True)
    for scale in (1, np.logspace(0, 12, 60)):  # the second needs wider sums, and so another program
        x, y = world.put(a * scale), world.put(b)
        tuned, forced = (dg.matmul(x, y, options=options, split=split) for split in ("tune", "k"))
        assert to_host(tuned).tobytes() == to_host(forced).tobytes()


def test_ranks_that_disagree_are_told_and_go_on(world, several_ranks):
    a = world.put(A)
    world.equal(dg.matmul(a, a, split="k"), A @ A)
    world.refuses(dg.ArgumentError, "split", dg.matmul, a, a, split="tune" if world.is_last else "auto")
    world.equal(dg.matmul(a, a, split="k"), A @ A)


@pytest.mark.parametrize("seed", range(8))
def test_random_products(world, seed):
    scenario = Scenario(seed, world.size, emulated=seed == 7)
    keywords, embedded = scenario.arguments(world.rank, 0.7 * world.on_gpu)
    result = dg.matmul(**keywords | {"split": "tune"})
    scenario.check(world.gather(to_host(result)))
    assert scenario.kept_other_bytes(embedded)
