"""Every rank's program gives the right result in any order of its queues, at the predicted cost."""

import os
from dataclasses import replace

import numpy as np
import pytest
from support.scenarios import VARIANTS, Scenario, use_small_blocks
from support.simulator import simulate

import distgemm as dg
from distgemm.cluster.machine import CPU_CORES, H100_NODES
from distgemm.compiler.cost.schedules import price
from distgemm.compiler.schedule.search import choose
from distgemm.compiler.target import Target
from distgemm.ir import program


@pytest.fixture(autouse=True)
def narrow_stripes(monkeypatch):
    monkeypatch.setattr("distgemm.compiler.lower.stripes.NARROWEST_STRIPE", 1)


def run_scenario(seed, ranks, has_device, limit=None, **shape):
    scenario, random = Scenario(seed, ranks, **shape), np.random.default_rng(seed)
    everyone, embedded = zip(*(scenario.arguments(rank) for rank in range(ranks)))
    target = Target(H100_NODES if has_device else CPU_CORES, np.arange(ranks) // 4, limit or 1 << 40)

    def make_schedule(problem):
        schedule = choose(problem, target).schedule
        if limit:
            return schedule
        steps = tuple(int(random.choice([1, 1, 1, 2, 3])) for _ in schedule.steps)
        return replace(schedule, steps=steps, overlap=has_device and random.random() < 0.8, lone_output=seed % 3 == 0)

    problem, schedule, finished = simulate(everyone, make_schedule, random, has_device, limit)
    scenario.check([own["out"].values() if "out" in own else rank.result for own, rank in zip(embedded, finished)])
    assert all(map(scenario.kept_other_bytes, embedded)), scenario

    cost = price(problem, schedule, target, exact=True)
    received = [rank.program.bytes_received for rank in finished]
    if problem.triangle:  # the price includes the factors' moves for steps that are left out
        assert (received <= cost.received).all(), scenario
    else:
        assert received == cost.received.tolist(), scenario
        assert {name for rank in finished for name in rank.program.collectives} == set(cost.collectives), scenario
    assert all(rank.moving_bytes <= bound for rank, bound in zip(finished, cost.workspace)), scenario
    return schedule, finished


@pytest.mark.parametrize("has_device", [False, True])
@pytest.mark.parametrize("ranks", range(1, 9))
def test_random_layouts_grids_and_steps(ranks, has_device):
    for seed in range(25 if ranks < 4 else 10):
        run_scenario(2 * seed + has_device, ranks, has_device)


@pytest.mark.parametrize("has_device", [False, True])
@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_emulated_products(ranks, has_device):
    for seed in range(12):
        run_scenario(2 * seed + has_device, ranks, has_device, emulated=True)


@pytest.mark.parametrize("variant", VARIANTS)
def test_triangles_gram_products_and_block_scales(monkeypatch, variant):
    use_small_blocks(monkeypatch)
    for seed in range(int(os.environ.get("FUZZ_CASES", "12"))):
        run_scenario(seed, (1, 4, 1, 7, 1, 3)[seed // 2 % 6], bool(seed % 2), **VARIANTS[variant])


def test_a_triangle_on_the_host_leaves_a_lone_buffer_before_the_next_chunk_enters(monkeypatch):
    use_small_blocks(monkeypatch)
    schedule, _ = run_scenario(1014, 1, True, fill="lower")
    assert schedule.overlap and schedule.lone_output and schedule.output_steps > 1


def test_a_rank_without_any_of_k_writes_only_the_triangle_of_its_addend():
    a, c = np.arange(10.0).reshape(5, 2), np.arange(25.0).reshape(5, 5)
    outs, target = np.full((2, 5, 5), -7.0), Target(CPU_CORES, np.zeros(2, int), 1 << 30)
    common = {"c": c, "beta": 1, "out_layout": dg.Partial(), "split": "k", "options": dg.MatmulOptions(fill="upper")}
    layouts = {"a_layout": dg.Sharded("k"), "b_layout": dg.Sharded("k"), "c_layout": dg.Replicated()}
    everyone = [{"a": x, "b": x.T, "out": out, **common, **layouts} for x, out in zip(np.hsplit(a, [0]), outs)]
    simulate(everyone, lambda problem: choose(problem, target).schedule, np.random.default_rng(0), False)
    np.testing.assert_array_equal(outs.sum(0), np.where(np.tri(5, k=-1), -14, a @ a.T + c))


@pytest.mark.parametrize("has_device", [False, True])
@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_programs_keep_to_a_memory_limit(ranks, has_device):
    limit, stepped = 48_000, 0
    for seed in range(8):
        schedule, finished = run_scenario(seed, ranks, has_device, limit, extents=(0, 37, 64, 81))
        assert all(rank.program.workspace_bytes <= limit for rank in finished)
        stepped += schedule.step_count > 1
    assert stepped or (ranks == 1 and not has_device)


def test_very_uneven_pieces_are_cut_anew():
    a, b = np.random.default_rng(0).integers(-99, 99, (2, 120, 120)).astype(float)
    layouts = {"b_layout": dg.Sharded("k"), "a_layout": dg.Sharded("m"), "out_layout": dg.Sharded("m"), "split": "m"}
    everyone = [{"a": x, "b": y, **layouts} for x, y in zip(np.split(a, 3), np.split(b, [100, 110]))]
    target = Target(CPU_CORES, np.zeros(3, int), 1 << 30)
    _, _, ranks = simulate(everyone, lambda problem: choose(problem, target).schedule, np.random.default_rng(0), False)
    assert ranks[1].program.collectives == ["send_recv", "all_gather"]
    np.testing.assert_array_equal(np.concatenate([rank.result for rank in ranks]), a @ b)


def test_a_box_that_is_empty_along_a_broadcast_axis_adds_nothing():
    random = np.random.default_rng(0)
    a, b = (random.integers(-9, 9, shape).astype(float) for shape in ((1, 1, 400, 8), (2, 3, 8, 8)))
    everyone = [
        {"a": x, "b": b, "a_layout": dg.Box(a.shape, (0, 0, row, 0)), "out_layout": dg.Partial(), "split": "m"}
        for x, row in ((a[:, :, :200], 0), (a[:, :, 200:], 200), (a[:0, :, :200], 0))
    ]
    target = Target(CPU_CORES, np.zeros(3, int), 1 << 30)
    _, _, ranks = simulate(everyone, lambda problem: choose(problem, target).schedule, random, False)
    np.testing.assert_array_equal(sum(rank.result for rank in ranks), a @ b)


def test_steps_do_not_follow_the_boxes_of_an_empty_factor():
    c, target = np.arange(40.0).reshape(10, 4), Target(CPU_CORES, np.zeros(3, int), 1 << 30)
    common = {"a": np.ones((3, 0)), "b": np.ones((0, 4)), "c": c, "split": {}}
    everyone = [{**common, "a_layout": dg.Box((10, 0), (row, 0))} for row in (0, 3, 6)]

    def stepped(problem):
        return replace(choose(problem, target).schedule, steps=(1, 2, 1, 1))

    for rank in simulate(everyone, stepped, np.random.default_rng(0), False)[2]:
        np.testing.assert_array_equal(rank.result, c)


def test_the_simulator_notices_missing_waits(monkeypatch):
    def forgetful(finished):
        program.add_waits(finished)
        finished.instructions = [each._replace(waits=each.waits[1:]) for each in finished.instructions]

    monkeypatch.setattr("distgemm.compiler.legalize.legalizer.add_waits", forgetful)
    with pytest.raises(AssertionError):
        for seed in range(20):
            run_scenario(seed, 2, True)


def test_k_can_be_split_within_a_device(monkeypatch):
    monkeypatch.setattr("distgemm.compiler.legalize.legalizer._PART_GRANULE", 2)
    monkeypatch.setattr("distgemm.backends.kernel_list.GpuRules.k_parts", lambda rules, product: 3)
    programs = [rank.program for seed in range(30) for rank in run_scenario(seed, 2, True)[1]]
    assert sum(getattr(each.operation, "parts", 1) > 1 for program in programs for each in program.instructions) > 10
