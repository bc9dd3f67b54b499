"""Plans for many ranks: traffic against the textbook, and real users' shapes."""

import json
import re

import numpy as np
import pytest

import distgemm as dg
from distgemm.cli import main
from distgemm.cluster.machine import CPU_CORES, H100_NODES
from distgemm.compiler.cost.schedules import lower_bound_elements
from distgemm.compiler.dry_run import dry_run, imagined_calls
from distgemm.compiler.lower.product import lower
from distgemm.layout.view import View
from distgemm.problem.call import ArraySpec, ByRole, Call, ScalarKinds, Settings, checked_settings
from distgemm.problem.descriptor import describe
from distgemm.problem.elements import BFLOAT16, COMPLEX128, FLOAT64

N = 12288


def planned(ranks, shapes, layouts, split="auto", type_=FLOAT64, machine=H100_NODES, **options):
    settings = checked_settings(layouts[0], layouts[1], None, layouts[2], dg.MatmulOptions(**options), split)
    arrays = {role: (shape, type_) for role, shape in zip("ab", shapes)}
    return dry_run(imagined_calls(arrays, settings, ScalarKinds(), ranks, machine.has_device), machine, None)


def plan_command(capsys, flags):
    assert main(["plan", *flags.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def elements_received(run):
    lowered = {lower(run.problem, run.choice.schedule, rank).bytes_received for rank in range(run.problem.ranks)}
    assert max(lowered) == run.stats.bytes_received
    return run.stats.bytes_received / 8


@pytest.mark.parametrize(("split", "axes"), [("m", "mkm"), ("n", "knn"), ("k", "kkm")])
def test_one_dimensional_grids_move_one_matrix(split, axes):
    run = planned(8, [(N, N)] * 2, [dg.Sharded(axis) for axis in axes], split, machine=CPU_CORES)
    assert elements_received(run) == N * N * 7 / 8


def test_a_two_dimensional_grid_is_summa():
    run = planned(16, [(N, N)] * 2, [dg.BlockCyclic((4, 4), (256, 256))] * 3, {"m": 4, "n": 4}, machine=CPU_CORES)
    assert elements_received(run) == 2 * N * N * (4 - 1) / 16


def test_a_three_dimensional_grid_meets_the_lower_bound():
    """Each operand starts spread over the line of ranks that needs it."""
    side, calls = N // 2, []
    for i, j, p in np.ndindex(2, 2, 2):
        starts = [
            (i * side + j * side // 2, p * side),
            (p * side + i * side // 2, j * side),
            (i * side + p * side // 2, j * side),
        ]
        a, b, d = (dg.Box((N, N), start, (side // 2, side)) for start in starts)
        form = ArraySpec("float64", 8, View.dense((side // 2, side)))
        calls.append(Call(checked_settings(a, b, None, d, dg.MatmulOptions(), "auto"), ByRole(form, form)))
    run = dry_run(calls, CPU_CORES, None)
    assert run.stats.split == {"batch": 1, "m": 2, "n": 2, "k": 2}
    assert elements_received(run) == 3 * side**2 / 2 == pytest.approx(run.lower_bound_bytes / 8)


def test_the_lower_bound_in_its_three_regimes():
    assert lower_bound_elements((1, 4096, 16, 16), 4) == 16 * 16 * 3 / 4
    assert lower_bound_elements((1, 1024, 1024, 4), 16) == 2 * 1024 * 4 * (1 / 4 - 1 / 16)
    assert lower_bound_elements((1, 64, 64, 64), 64) == pytest.approx(3 * 16 * 16 - 3 * 64)
    assert lower_bound_elements((64, 64, 64, 64), 8) == 0


def test_a_cube_on_4096_ranks(capsys):
    layouts = " ".join(f"--{role}-layout block-cyclic:64x64:256x256" for role in ("a", "b", "out"))
    report = plan_command(capsys, f"--ranks 4096 --m 65536 --n 65536 --k 65536 --dtype f64 {layouts}")
    assert report["lower_bound_bytes"] <= report["bytes_received"] <= 1.25 * report["lower_bound_bytes"]


RPA = "--m 17408 --n 17408 --k 3473408 --dtype f64 --trans-a T --operands host"


@pytest.mark.parametrize("layout", ["sharded:k", "block-cyclic:4x2:1024x1024"])
def test_484_gb_on_the_hosts_of_8_ranks(capsys, layout):
    flags = f"--ranks 8 {RPA} --a-layout {layout} --b-layout {layout} --out-layout block-cyclic:auto:128x128"
    report = plan_command(capsys, f"{flags} --memory-limit 40GiB")
    assert 0 < report["peak_workspace_bytes"] <= 40 << 30 and report["steps"] > 1 and report["overlap"]


@pytest.mark.parametrize("out", ["sharded:m", "block-cyclic:8x8:128x128"])
def test_stripes_on_64_ranks_receive_at_most_one_result(capsys, out):
    report = plan_command(capsys, f"--ranks 64 {RPA} --a-layout sharded:k --b-layout sharded:k --out-layout {out}")
    assert report["bytes_received"] <= 8 * 17408**2


@pytest.mark.parametrize("seed", range(3))
def test_uneven_stripes_of_a_tall_gram_matrix_stay_where_they_are(seed):
    random = np.random.default_rng(seed)
    weights = random.random(64) * (random.random(64) > 0.15)
    stripes = dg.Sharded("k", random.multinomial(10**6, weights / weights.sum()))
    layouts = stripes, stripes, dg.BlockCyclic((8, 8), (64, 64))
    run = planned(64, [(10**6, 10**4)] * 2, layouts, type_=COMPLEX128, conjugate_transpose_a=True)
    assert 0 in stripes.sizes
    for rank in range(0, 64, 9):
        instructions = lower(run.problem, run.choice.schedule, rank).instructions
        assert not [each for each in instructions if each.phase in ("move a", "move b")]


@pytest.mark.parametrize("axis", [0, 1])
def test_anything_sharded_on_a_batch_axis_moves_nothing(axis):
    sharded = dg.Sharded(axis, [9, 0, 1, 0, 2])
    assert planned(5, [(12, 12, 4096, 4096)] * 2, [sharded] * 3).stats.bytes_received == 0


def test_the_largest_operand_stays_in_place():
    rows = dg.Sharded(0)
    assert planned(8, [(10**6, 512), (512, 512)], [rows] * 3).stats.split["m"] == 8
    assert planned(8, [(512, 10**6), (10**6, 512)], [dg.Sharded(1), rows, rows]).stats.split["k"] == 8


def test_a_tiny_product_leaves_ranks_idle():
    run = planned(64, [(16, 16)] * 2, [dg.Root()] * 3)
    assert set(run.stats.split.values()) == {1} and run.stats.collectives == []


def test_a_prime_number_of_ranks_is_not_held_to_a_line():
    run = planned(67, [(16384, 16384)] * 2, [dg.Sharded(0)] * 3)
    assert sum(count > 1 for count in run.stats.split.values()) > 1 and np.prod(list(run.stats.split.values())) >= 64


def test_overlap_is_chosen_only_where_it_wins():
    layouts = [dg.Sharded(axis) for axis in "kkm"]
    large, small = [(4096, 49152), (49152, 12288)], [(256, 256)] * 2
    assert planned(8, large, layouts, type_=BFLOAT16).choice.schedule.overlap
    assert planned(8, small, layouts, type_=BFLOAT16).choice.schedule.step_count == 1
    assert planned(8, large, layouts, type_=BFLOAT16, machine=CPU_CORES).choice.schedule.step_count == 1


def test_offsets_beyond_32_bits():
    desc, flat = dg.GemmDesc(1, 1, 1, batch_count=3, a_stride=2**31), ArraySpec("float64", 8, View.dense((2**33,)))
    settings = checked_settings(*[dg.Replicated()] * 4, dg.MatmulOptions(), "batch")
    calls = [Call(*describe(desc, settings, (flat, flat, None, flat, *[None] * 4), rank, 3)) for rank in range(3)]
    shares = [
        line.split()[2] for line in dry_run(calls, CPU_CORES, None).explain(3).splitlines() if line.startswith("  A")
    ]
    assert shares == [str(0), str(2**31), str(2**32)]


def test_a_scaling_table_and_its_plot(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    assert main(["plan", "--ranks", "1,2", "8", "--m=4096", "--n=4096", "--k=4096", f"--plot={tmp_path}/p.png"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[3:]] == ["1", "2", "8"]
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--dtype int64", 2, "int64"),
        ("--split m=two", 2, "--split"),
        ("--a-layout diagonal", 2, "not a layout"),
        ("--a-layout sharded:n", 2, "lacks"),
        ("--alpha one", 2, "not a number"),
        ("--compute-type 32i", 2, "nearest"),
        ("--m 8000000 --n 8000000 --k 8000000", 2, "more ranks"),
        ("--operands host --memory-limit 1KiB", 1, "smallest workable step"),
    ],
)
def test_bad_flags(capsys, flags, status, message):
    assert main(f"plan --ranks 4 --m 4096 --n 4096 --k 4096 {flags}".split()) == status
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


@pytest.mark.parametrize("machine", [CPU_CORES, H100_NODES], ids=["cpu", "cuda"])
@pytest.mark.parametrize(
    ("layout", "limit"), [(dg.Sharded("k"), 100), (dg.Sharded("k"), 3000), (dg.Partial(), 100)], ids=str
)
def test_an_emulated_product_fits_the_need_that_its_refusal_states(machine, layout, limit):
    options = dg.MatmulOptions(compute_type="emulated")
    settings = checked_settings(layout, layout, None, dg.Sharded("m"), options, "k")
    calls = imagined_calls(dict.fromkeys("ab", ((40, 40), COMPLEX128)), settings, ScalarKinds(), 2, machine.has_device)
    with pytest.raises(dg.MemoryLimitError, match=f"limit is {limit} bytes") as caught:
        dry_run(calls, machine, limit)
    need = int(re.search(r"needs (\d+)", str(caught.value))[1])
    assert dry_run(calls, machine, need).stats.peak_workspace_bytes <= need


def test_a_partial_factor_is_summed_before_an_emulated_product():
    run = planned(4, [(64, 64)] * 2, [dg.Partial(), dg.Replicated(), dg.Sharded("m")], "m", compute_type="emulated")
    assert (run.stats.collectives, run.stats.bytes_received) == (["reduce_scatter"], 8 * 48 * 64)
    assert run.problem.a.refs[0].buffer == "a.fetched"


def test_tiles_that_no_memory_could_spare_are_not_too_many(monkeypatch):
    monkeypatch.setattr("distgemm.compiler.legalize.legalizer.MOST_STEPS", 4)
    arrays = {"a": ((1, 9000), FLOAT64), "b": ((9000, 1), FLOAT64)}
    calls = imagined_calls(arrays, Settings(options=dg.MatmulOptions(reproducible=True)), ScalarKinds(), 1, False)
    assert dry_run(calls, CPU_CORES, 1 << 24).stats.kernel == "emulated"


def test_blocks_of_one_element():
    run = planned(16, [(20_000, 20_000)] * 2, [dg.BlockCyclic((4, 4), (1, 1))] * 3, {"m": 4, "n": 4}, machine=CPU_CORES)
    assert run.stats.bytes_received == 2 * 20_000**2 * (4 - 1) / 16 * 8


def test_too_many_parts_of_one_axis_are_refused():
    with pytest.raises(dg.UnsupportedError, match="100000 parts along one axis"):
        planned(100_000, [(64, 10**7), (10**7, 64)], [dg.Sharded("k"), dg.Sharded("k"), dg.Replicated()])


@pytest.mark.parametrize(
    ("flags", "refusal"),
    [
        (
            "--ranks 2 --dtype float16 --m 50 --n 8 --k 1 --alpha 2 --a-layout sharded:m --b-layout sharded:k "
            "--out-layout sharded:m --memory-limit 100",
            "but the limit is",
        ),
        ("--ranks 1 --dtype float16 --m 1000 --n 1000 --k 1000 --memory-limit 20000", "but the limit is"),
        ("--ranks 1 --dtype int8 --batch 64 --m 45141 --n 12713 --k 35856", "whatever the memory_limit"),
    ],
)
def test_hopeless_products_are_refused(capsys, flags, refusal):
    assert main(["plan", "--backend=cpu", *flags.split()]) != 0
    assert refusal in capsys.readouterr().err
