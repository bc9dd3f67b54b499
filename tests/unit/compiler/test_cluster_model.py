"""The two-level model: against published times, in the choice of grids and overlap, and as `info` fits it."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support.jobs import ROOT

import distgemm as dg
from distgemm.cli import main
from distgemm.cluster.machine import CPU_CORES, H100_NODES
from distgemm.compiler.cost.transfers import transfer_seconds
from distgemm.compiler.dry_run import imagined_calls
from distgemm.compiler.schedule.search import choose
from distgemm.compiler.schedule.shortlist import shortlist
from distgemm.compiler.target import Target
from distgemm.diagnostics.calibration import LinkTimes, with_link, with_network
from distgemm.problem.call import ScalarKinds, checked_settings
from distgemm.problem.elements import BFLOAT16, FLOAT64
from distgemm.problem.product import build_problem

ROWS = [dg.Sharded(0)] * 3
BLOCKS, ROUND_ROBIN = np.arange(64) // 8, np.arange(64) % 8
SHUFFLED = np.random.default_rng(0).permutation(BLOCKS)


def product(ranks, m, n, k, layouts, split="auto", type_=FLOAT64, on_gpu=True):
    settings = checked_settings(layouts[0], layouts[1], None, layouts[2], dg.MatmulOptions(), split)
    arrays = {"a": ((m, k), type_), "b": ((k, n), type_)}
    return build_problem(imagined_calls(arrays, settings, ScalarKinds(), ranks, on_gpu), on_gpu)


def target(nodes, machine=H100_NODES):
    return Target(machine, np.array(nodes), 60 << 30)


def plan_command(capsys, flags):
    assert main(["plan", *flags.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_model_agrees_with_published_times(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import published

    rows = [row for row in published.comparisons() if row.group != "left out"]
    error, share_near = published.accuracy(rows)
    assert len(rows) > 150 and error <= 0.15 and share_near >= 0.9


def test_a_reduce_scatter_over_whole_nodes_uses_all_their_network_cards():
    """80 H100s have been measured at 316 GB/s of bus bandwidth."""
    problem = product(80, 80 * 512, 26214, 80, [dg.Sharded(axis) for axis in "kkm"], "k")
    cost = choose(problem, target(np.arange(80) // 8)).cost
    assert cost.collectives == ("reduce_scatter",)
    assert cost.received.max() / cost.transfer_seconds == pytest.approx(316e9, rel=0.15)


@pytest.mark.parametrize("machine", [CPU_CORES, H100_NODES], ids=["mpi", "nccl"])
@pytest.mark.parametrize(
    "kind", ["all_gather", "reduce_scatter", "all_reduce", "broadcast", "reduce", "all_to_all", "send_recv"]
)
def test_every_kind_takes_arrays_and_is_slower_across_nodes(machine, kind):
    ranks, nodes = np.array([1, 8, 8]), np.array([1, 1, 8])
    alone, near, far = together = transfer_seconds(machine, kind, 1 << 28, ranks, nodes)
    assert 0 == alone < near < far
    assert [transfer_seconds(machine, kind, 1 << 28, int(p), int(n)) for p, n in zip(ranks, nodes)] == [*together]


@pytest.mark.parametrize("nodes", [BLOCKS, ROUND_ROBIN, SHUFFLED], ids=["blocks", "round-robin", "shuffled"])
def test_the_heaviest_exchange_stays_inside_a_node(nodes):
    """The factors lie everywhere, so only the sums move."""
    layouts = dg.Replicated(), dg.Replicated(), dg.Sharded(1)
    problem = product(64, 16384, 16384, 4096, layouts, {"m": 8, "k": 8})
    rows = choose(problem, target(nodes)).schedule.tiles.axes[problem.axes.m].choice
    assert [len(set(nodes[rows == each])) for each in range(8)] == [1] * 8


def test_round_robin_ranks_get_blocks_of_the_grid():
    """Rows and columns are equally heavy, so both should have several network cards of each node."""
    layouts = [dg.Sharded(axis) for axis in "kkm"]
    problem, nodes = product(64, 32768, 32768, 32768, layouts, {"m": 8, "n": 8}), ROUND_ROBIN
    tiles = choose(problem, target(nodes)).schedule.tiles
    for node in range(8):
        sides = [len(set(tiles.axes[axis].choice[nodes == node])) for axis in (problem.axes.m, problem.axes.n)]
        assert sorted(sides) == [2, 4]


@pytest.mark.parametrize(
    ("extents", "axes", "wins"),
    [
        ((1024, 53248, 4096), "mnn", False),
        ((1024, 53248, 16384), "mnn", False),
        ((2048, 53248, 4096), "mnn", False),
        ((2048, 53248, 16384), "mnn", False),
        ((512, 4096, 114688), "kkm", False),
        ((2048, 4096, 114688), "kkm", False),
        ((4096, 53248, 16384), "mnn", True),
        ((4096, 49152, 12288), "mnn", True),
        ((4096, 12288, 49152), "kkm", True),
    ],
)
def test_overlap_from_the_host_is_chosen_where_it_has_been_seen_to_win(extents, axes, wins):
    problem = product(8, *extents, [*map(dg.Sharded, axes)], type_=BFLOAT16)
    assert choose(problem, target([0] * 8)).schedule.overlap == wins


@pytest.mark.parametrize("fault", [{"link_latency": 10.0}, {"link_bandwidth": 1e3}, {"memory_bandwidth": 1e3}], ids=str)
@pytest.mark.parametrize("machine", [CPU_CORES, H100_NODES], ids=["cpu", "cuda"])
def test_a_shortlist_survives_a_wrong_machine(machine, fault):
    problem = product(2, 2048, 2048, 2048, ROWS, on_gpu=machine.has_device)
    choices = shortlist(problem, target([0, 0], replace(machine, **fault)))
    assert {name for each in choices for name, count in each.schedule.split.items() if count == 2} == {*"mnk"}


def test_calibration_finds_the_figures_behind_its_times():
    true = replace(H100_NODES, link_bandwidth=200e9, switch_bandwidth=170e9, transfer_overhead=100e-6)
    true, nbytes = replace(true, network_latency=50e-6, network_bandwidth=20e9), 1 << 28

    def times(machine, ranks, nodes):
        calls = ("all_gather", 0), ("all_gather", nbytes), ("all_reduce", nbytes)
        tiny, gather, total = (100e-6 + transfer_seconds(machine, *each, ranks, nodes) for each in calls)
        return LinkTimes(ranks, nbytes, tiny, gather, total + 2 * nbytes / machine.memory_bandwidth)

    found = with_network(with_link(H100_NODES, times(true, 8, 1)), times(true, 4, 4))
    for key, value in true.entries.items():
        assert found.entries[key] == (pytest.approx(value, rel=1e-6) if isinstance(value, float) else value), key
    assert with_link(H100_NODES, times(replace(true, switch_bandwidth=0), 8, 1)).switch_bandwidth == 0


def test_presets_nodes_and_what_fits(capsys):
    flags = "--ranks 8 --m 65536 --n 65536 --k 65536 --dtype f64 --compute-type 64f " + " ".join(
        f"--{role}-layout sharded:0" for role in ("a", "b", "out")
    )
    fast, slow, apart = (
        plan_command(capsys, f"{flags} --machine {each}") for each in ("h100", "l40s", "h100 --ranks-per-node 1")
    )
    assert slow["predicted_seconds"] > 2 * 65536**3 / 8 / 1.43e12 > apart["predicted_seconds"]
    assert apart["predicted_seconds"] > fast["predicted_seconds"] and apart["ranks_per_node"] == 1
    assert (fast["operand_bytes"], fast["fits"]) == (3 * 65536**2, True)
    whole = "--ranks 2 --m 49152 --n 49152 --k 49152 --dtype f64"
    assert [plan_command(capsys, f"{whole} --machine {each}")["fits"] for each in ("v100", "h200")] == [False, True]
    assert plan_command(capsys, f"{whole} --machine v100 --operands host")["fits"]


def test_what_cannot_be_tuned_says_so(capsys):
    assert main(["plan", "--ranks", "2", "--m", "8", "--n", "8", "--k", "8", "--split", "tune"]) == 2
    assert "cannot time" in capsys.readouterr().err
