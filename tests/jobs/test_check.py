"""`distgemm check` as a user starts it, on a sound machine and on faulty ones."""

import json
import re

from support.jobs import ROOT, distgemm, facts, python

from distgemm.cluster.machine import load_machine
from distgemm.problem import elements as el

COLLECTIVES = "all_gather", "reduce_scatter", "all_reduce", "broadcast", "reduce", "send_recv"
LAYOUTS = "replicated", "root", "sharded", "block-cyclic", "box", "partial"


def test_one_rank_passes_and_saves_a_machine_file(tmp_path):
    text = distgemm("check", "--save", "machine.json", cwd=tmp_path, environment={"OPENBLAS_NUM_THREADS": "1"}).stdout
    assert re.search(r"time +model +baseline", text) and re.search(r"not run +collectives", text)
    assert re.search(r"verdict +passed", text) and "WRONG" not in text
    assert "measured" in load_machine(tmp_path / "machine.json").name


def test_two_ranks_run_everything():
    report = facts("check", ranks=2)
    rows = {row["name"]: row for row in report["rows"]}
    assert report["passed"] is True
    for kind in COLLECTIVES:
        assert rows[f"collective {kind}"]["collectives"] == [kind]
    assert all(rows[f"layout {name}"]["collectives"] for name in LAYOUTS)
    assert all(f"type {type_}" in rows for type_ in el.NARROWEST_FIRST if type_ is not el.INT32)
    assert rows["kernel emulated float32"]["kernel"] == rows["kernel reproducible"]["kernel"] == "emulated"
    assert rows["grouped float64"]["kernel"] == rows["grouped experts"]["kernel"] == "grouped"
    assert rows.keys() >= {"grouped complex64", "block scales", "contraction"}
    for name, row in rows.items():
        assert row["error"] == 0 or "float8" in name or name == "block scales"
        assert min(row["seconds"], row["predicted_seconds"], row["baseline_seconds"]) > 0


def test_faults_in_a_kernel_and_a_collective_fail_and_a_slow_rank_is_named(tmp_path):
    script = ROOT / "tests" / "support" / "planted_faults.py"
    overruled = {"DISTGEMM_TRANSPORT": "nccl"}  # by the script's flag, in every context that `check` opens
    done = python(
        script, "kernel", "collective", "slow", "save", ranks=2, status=1, cwd=tmp_path, environment=overruled
    )
    report = json.loads(done.stdout.splitlines()[0])
    wrong = {row["name"]: row["wrong_ranks"] for row in report["rows"] if row["error"] != 0}
    assert report["passed"] is False and not (tmp_path / "machine.json").exists()
    assert wrong == {key: [1] for key in ["type complex64", "grouped complex64", "collective reduce", "layout root"]}
    assert "type complex64 (on rank 1)" in done.stderr
    assert [each.split(" (")[0] for each in report["slow"]] == ["rank 1"]


def test_a_file_that_cannot_be_saved_is_refused_at_once(tmp_path):
    assert "folder" in distgemm("check", "--save", tmp_path / "no" / "machine.json", status=2).stderr
