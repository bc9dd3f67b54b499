"""The commands, on several ranks."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import redirect_stdout, suppress

import numpy as np
import pytest
from support.failing_jobs import wait_until, watched_job
from support.file_jobs import hidden_files, integers, run
from support.jobs import distgemm, facts
from support.scenarios import BF16

from distgemm.cli import main

KEYS = {"seconds", "tflops", "error", "backend", "transport", "ranks", "split"}


def save(folder, **arrays):
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)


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


# Each write takes a while, so that the job is still running when the test acts, however fast the machine is.
SLOWLY = """
import os, sys, time
from distgemm.cli import main
from distgemm.outofcore import progress
from distgemm.outofcore.files.arrays import Contiguous
write, progress._QUIET_SECONDS = Contiguous.write, 0
def slowly(*arguments):
    with open("writers", "a") as file:
        print(os.getpid(), file=file)
    time.sleep(float(sys.argv[1]))
    write(*arguments)
Contiguous.write = slowly
sys.exit(main(sys.argv[2:]))
"""


def launcher_passes_on(number):
    block, wait = f"pthread_sigmask(SIG_BLOCK, [{number:d}])", f"sigtimedwait([{number:d}], 5)"
    rank = f"from signal import *; print({block}, flush=True); print({wait})"
    keywords = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["mpirun", "-n", "1", sys.executable, "-c", rank], **keywords) as job:
        job.stdout.readline()
        job.send_signal(number)
        return "None" not in job.stdout.read()


@pytest.mark.parametrize(("number", "target"), [(signal.SIGUSR1, "launcher"), (signal.SIGTERM, "one rank")])
def test_a_signal_saves_the_job_for_another_rank_count(tmp_path, number, target):
    if target == "launcher" and not launcher_passes_on(number):
        pytest.skip(f"this mpirun does not pass {number.name} on to any program")
    a, b, writers = integers(2000, 9), integers(9, 1000), tmp_path / "writers"
    save(tmp_path, A=a, B=b)
    arguments = "run", "A.npy", "B.npy", "-o", "D.npy", "--resume"
    with watched_job([sys.executable, "-c", SLOWLY, 0.3, *arguments, "--memory-limit", "1MiB"], tmp_path, 2) as job:
        wait_until(lambda: writers.exists() and writers.read_text().count("\n") > 2, "the second part")
        os.kill(job.pid if target == "launcher" else int(writers.read_text().split()[0]), number)
    assert job.returncode == 75 and job.log.count(f"stopped by {number.name}") == 1, job.log
    assert "multiplying: " in job.log and "\r" not in job.log and not (tmp_path / "D.npy").exists()
    assert 0 < facts(*arguments, ranks=3, cwd=tmp_path)["resumed"] < 1
    np.testing.assert_array_equal(np.load(tmp_path / "D.npy"), a @ b)
    assert hidden_files(tmp_path) == []


def test_a_terminal_gets_a_bar_through_the_launcher(tmp_path):
    save(tmp_path, A=integers(300, 300))
    (terminal, device), shown = pty.openpty(), b""
    job = "mpirun", "-n", "2", sys.executable, "-c", SLOWLY, "0", "run", "A.npy", "A.npy", "-o", "D.npy"
    keywords = {"stdin": subprocess.DEVNULL, "stderr": device, "cwd": tmp_path, "env": os.environ | {"TERM": "xterm"}}
    subprocess.run([*job, "--memory-limit", "1MiB"], check=True, timeout=240, **keywords)
    os.close(device)
    with suppress(OSError), open(terminal, "rb", buffering=0) as file:
        while text := file.read(4096):
            shown += text
    assert b"\rmultiplying [#" in shown and b"#] 100%" in shown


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


def test_bench_refuses_a_result_that_cannot_fit():
    assert "inputs and result take" in distgemm("bench", "--m", 10**7, "--n", 10**7, "--k", 1, status=1).stderr


def test_info_measures_a_machine_that_plans_can_use(tmp_path):
    report = facts("info", "--save", tmp_path / "machine.json", ranks=2)
    assert report["ranks"] == len(report["placement"]) == 2 and report["unmeasured"] == ["network"]
    assert report["capabilities"]["fp16_supported"] == (report["backend"] == "cuda")
    sizes = "--m", 99, "--n", 99, "--k", 99, "--machine", tmp_path / "machine.json"
    assert facts("plan", "--ranks", 4, *sizes)["machine"] == report["machine"]["name"]
    assert facts("bench", *sizes)["verified"]


def test_resuming_does_not_repeat_an_update_after_an_input_was_touched(tmp_path):
    for name in "AC":
        np.save(tmp_path / name, np.eye(2))
    command = ["run", "A.npy", "A.npy", "--c", "C.npy", "-o", "C.npy", "--resume"]
    distgemm(*command, cwd=tmp_path)
    np.save(tmp_path / "A", np.eye(2))
    assert "already updated" in distgemm(*command, cwd=tmp_path, status=2).stderr
    np.testing.assert_array_equal(np.load(tmp_path / "C.npy"), 2 * np.eye(2))


PLAN = ["plan", "--ranks=2", "--m=2", "--n=2", "--k=2"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--c-layout=root", "takes --out-layout"), ("--type-c=f16", "takes --type-d"), ("--a-layout=", "not a layout")],
)
def test_a_flag_that_would_do_nothing_is_refused(tmp_path, capsys, flag, message):
    save(tmp_path, A=integers(2, 2))
    assert message in run(f"{tmp_path}/A.npy {tmp_path}/A.npy -o {tmp_path}/D.npy {flag}", 2)
    assert main([*PLAN, flag]) == 2 and message in capsys.readouterr().err


def test_a_file_job_refuses_to_tune(tmp_path, capsys):
    np.save(a := tmp_path / "A.npy", np.ones((4, 4)))
    assert main(["run", str(a), str(a), "-o", str(tmp_path / "D.npy"), "--split", "tune"]) == 2
    assert "bench --split tune" in capsys.readouterr().err and os.listdir(tmp_path) == ["A.npy"]


def test_a_conjugate_transpose_wins_over_the_plain_flag(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path, A=[[1j]])
    run("A.npy A.npy -o D.npy --conjugate-transpose-a --transpose-a --transpose-b")
    assert np.load("D.npy") == 1


def test_a_report_that_cannot_be_written(capsys):
    with open("/dev/full", "w") as full, redirect_stdout(full):
        assert main(PLAN) == 1
    assert capsys.readouterr().err == "distgemm: cannot write the report: No space left on device\n"
