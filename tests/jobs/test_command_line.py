"""The commands, on several ranks."""

import os

import numpy as np
import pytest
from support.jobs import distgemm, facts
from support.scenarios import BF16

KEYS = {"seconds", "tflops", "error", "backend", "transport", "ranks", "split"}


def save(folder, **arrays):
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)


def integers(*shape):
    return np.random.default_rng(shape).integers(-99, 99, shape).astype(float)


def test_the_bare_command_verifies_each_split():
    rows = [line.split() for line in distgemm(ranks=2).stdout.splitlines()[3:]]
    assert [(row[0], row[-1]) for row in rows] == [(split, "ok") for split in ("batch", "m", "n", "k", "auto")]


def test_files_on_eight_ranks(tmp_path):
    a, b = integers(203, 301), np.asfortranarray(integers(301, 157))
    save(tmp_path, A=a, B=b)
    report = facts("run", "A.npy", "B.npy", "-o", "D.npy", "--verify", ranks=8, cwd=tmp_path)
    np.testing.assert_array_equal(np.load(tmp_path / "D.npy"), a @ b)
    assert set(report) >= KEYS and report["ranks"] == 8 and report["error"] < 1e-15
    assert report["transport"] == (os.environ.get("DISTGEMM_TRANSPORT") or report["transport"])


def test_files_with_every_kind_of_flag(tmp_path):
    a, b, c = integers(2, 9, 7) + 1j * integers(9, 7), integers(9, 11), integers(2, 7, 11)
    save(tmp_path, A=a, B=b, C=c, bias=integers(11), rows=integers(7))
    flags = "--c C.npy --alpha 1+2i --beta -3-1i --trans-a C --bias bias.npy --a-scale rows.npy --split m=3 --verify"
    layouts = "--a-layout root:1 --b-layout partial --c-layout sharded:n --out-layout block-cyclic:1x3:2x2"
    distgemm("run", "A.npy", "B.npy", "-o", "C.npy", *flags.split(), *layouts.split(), ranks=3, cwd=tmp_path)
    due = (1 + 2j) * integers(7)[:, None] * (a.conj().swapaxes(1, 2) @ b) + (-3 - 1j) * c + integers(11)
    np.testing.assert_array_equal(np.load(tmp_path / "C.npy"), due)


def test_bfloat16_files(tmp_path):
    a = integers(5, 5).astype(BF16)
    save(tmp_path, A=a)
    distgemm("run", "A.npy", "A.npy", "-o", "D.npy", "--type-a", "bf16", "--type-b", "bf16", ranks=2, cwd=tmp_path)
    np.testing.assert_array_equal(
        np.load(tmp_path / "D.npy").view(BF16), (a.astype(float) @ a.astype(float)).astype(BF16)
    )


@pytest.mark.parametrize(
    ("b", "status", "message"),
    [
        ("missing", 2, "cannot read missing.npy"),
        ("cut", 2, "cut short"),
        ("tall", 2, "k is 6 in a but 7"),
        ("nan", 1, "NaN"),
    ],
)
def test_a_bad_file_gives_one_error_and_leaves_the_old_output(tmp_path, b, status, message):
    save(tmp_path, A=integers(6, 6), tall=integers(7, 6), nan=integers(6, 6) * np.nan, D=[42])
    (tmp_path / "cut.npy").write_bytes((tmp_path / "A.npy").read_bytes()[:-1])
    before = sorted(tmp_path.iterdir())
    done = distgemm("run", "A.npy", f"{b}.npy", "-o", "D.npy", "--verify", ranks=3, cwd=tmp_path, status=status)
    assert done.stderr.count(message) == 1 and "Traceback" not in done.stderr
    assert sorted(tmp_path.iterdir()) == before and np.load(tmp_path / "D.npy") == 42


@pytest.mark.parametrize(
    "flags",
    [
        "--dtype bf16 --batch 3 --epilog gelu_bias --beta 0.5 --split k --a-layout sharded:batch",
        "--dtype e4m3 --fast-accum --a-scale 0.5 --type-d e5m2 --d-scale 0.25 --trans-b T",
        "--dtype int4 --type-b int8 --out-layout partial --split k --memory-limit 1MiB",
        "--dtype c64 --compute-type 32f_fast_tf32 --alpha 2i --operands host --algo algo0",
    ],
)
def test_bench(flags):
    report = facts("bench", "--m", 65, "--n", 47, "--k", 129, "--repeats", 1, *flags.split(), ranks=2)
    assert set(report) >= KEYS and report["verified"] and report["seconds"] > 0


def test_info_measures_a_machine_that_plans_can_use(tmp_path):
    report = facts("info", "--save", tmp_path / "machine.json", ranks=2)
    assert report["ranks"] == len(report["placement"]) == 2 and report["unmeasured"] == ["network"]
    assert report["capabilities"]["fp16_supported"] == (report["backend"] == "cuda")
    sizes = "--m", 99, "--n", 99, "--k", 99, "--machine", tmp_path / "machine.json"
    assert facts("plan", "--ranks", 4, *sizes)["machine"] == report["machine"]["name"]
    assert facts("bench", *sizes)["verified"]
