"""An update of a file is neither lost to a second job, nor applied twice by `--resume`."""

import errno
import fcntl
import os
import random
import signal
import time
from contextlib import ExitStack
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file
from support.file_jobs import attempt, hidden_files, integers, run, throw

from distgemm.outofcore import job as engine
from distgemm.outofcore.files.arrays import Contiguous
from distgemm.outofcore.resume import output

A, B, C = integers(7, 5), integers(5, 5), integers(7, 5, seed=1)
UPDATE = "A.npy B.npy --c C.npy -o C.npy"


def save(path, **arrays):
    if path.endswith(".safetensors"):
        return save_file(arrays, path)
    with h5py.File(path, "w") as file:
        file.update(arrays)


def load(path):
    if path.endswith(".safetensors"):
        return load_file(path)
    with h5py.File(path) as file:
        return {name: file[name][:] for name in file}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, array in {"A": A, "B": B, "C": C}.items():
        np.save(name, array)
    save("p.h5", x=A, w=B)


@pytest.fixture
def impatient(monkeypatch):
    clock = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: 1000 * clock())


MOMENTS = [(engine, "open_inputs"), (os, "statvfs"), (Contiguous, "write"), (output.Output, "_tidy_up")]


@pytest.mark.parametrize("moment", MOMENTS, ids=[name for _, name in MOMENTS])
@pytest.mark.parametrize("name", ["C.npy", "link.npy", "here/C.npy --resume"])
def test_a_second_job_is_refused_at_any_moment_of_the_first(at_call, impatient, moment, name):
    os.symlink("C.npy", "link.npy")
    os.symlink(".", "here")
    second = []
    at_call(*moment, 1, lambda: second.extend(attempt(f"{UPDATE} -o {name}")))
    first = attempt(UPDATE)
    assert (first[0], second[0]) == (0, 2) and "another job is writing" in second[2]
    assert_array_equal(np.load("C.npy"), C + A @ B)
    assert hidden_files(Path()) == [".C.npy.resume"]


@pytest.mark.parametrize("path", ["p.h5", "new.h5", "new.safetensors"])
def test_two_jobs_for_different_arrays_of_one_file(at_call, impatient, path):
    second = []
    at_call(os, "statvfs", 1, lambda: second.extend(attempt(f"C.npy B.npy -o {path}:second")))
    first = attempt(f"A.npy B.npy -o {path}:first")
    assert (first[0], second[0]) == (0, 2)
    run(f"C.npy B.npy -o {path}:second")
    assert_array_equal([load(path)["first"], load(path)["second"]], [A @ B, C @ B])


def test_a_job_that_waits_for_the_lock_goes_on_only_if_its_holder_was_killed(at_call):
    with ExitStack() as first:
        first.enter_context(output.output_lock(Path("C.npy")))
        at_call(time, "sleep", 1, first.close)
        assert "another job is writing" in run(UPDATE, 2)
    with open(".C.npy.lock", "w") as killed:
        fcntl.flock(killed, fcntl.LOCK_EX)
        at_call(time, "sleep", 1, killed.close)
        run(UPDATE)
    assert_array_equal(np.load("C.npy"), C + A @ B)
    assert hidden_files(Path()) == [".C.npy.resume"]


def test_without_locks_an_update_still_fails_rather_than_lose_another(at_call, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: throw(OSError(errno.ENOLCK, "")))
    np.save("theirs", np.vstack([C, C]))
    at_call(Contiguous, "write", 1, lambda: os.replace("theirs.npy", "C.npy"))
    assert "C.npy has changed during the job" in run(UPDATE, 1)
    assert_array_equal(np.load("C.npy"), np.vstack([C, C]))


@pytest.mark.parametrize("path", ["p.h5", "p.safetensors"])
def test_an_update_is_remembered_after_another_job_for_its_file(path):
    save(path, x=np.ones((3, 3)), w=2 * np.eye(3))
    parts = [run(f"{path}:x {path}:w -o {path}:{name} --resume")["parts"] for name in "xyxy"]
    assert_array_equal([load(path)["x"], load(path)["y"]], [np.full((3, 3), 2), np.full((3, 3), 4)])
    assert parts == [1, 1, 0, 0]


def test_a_sum_of_several_updates_can_be_resumed_and_begun_anew():
    script = [f"{UPDATE} --alpha {alpha} --resume" for alpha in (1, 2, 4)]
    for line in script[:2] + script:
        run(line)
    assert_array_equal(np.load("C.npy"), C + 7 * A @ B)
    np.save("C", 2 * C)
    for line in script:
        run(line)
    assert_array_equal(np.load("C.npy"), 2 * C + 7 * A @ B)
    for line in 2 * ["A.npy B.npy -o C.npy --resume", *script]:
        run(line)
    assert_array_equal(np.load("C.npy"), 8 * A @ B)


@pytest.mark.parametrize("ending", ["stop", "kill", "failed check", "no resume"])
def test_an_update_is_remembered_however_another_job_ends(at_call, ending):
    update, other = "p.h5:x p.h5:w -o p.h5:x --resume", "C.npy B.npy -o p.h5:y --verify"
    run(update)
    if ending == "stop":
        at_call(Contiguous, "write", 1, lambda: signal.raise_signal(signal.SIGUSR1))
    elif ending == "kill":
        at_call(Contiguous, "write", 1, lambda: throw(KeyboardInterrupt()))
    elif ending == "failed check":
        np.save("C", C * np.nan)
    run(other, {"stop": 75, "kill": 130, "failed check": 1, "no resume": 0}[ending])
    assert run(update)["parts"] == 0
    assert_array_equal(load("p.h5")["x"], A @ B)
    if ending == "stop":
        assert run(f"{other} --resume")["resumed"] == 1


def test_an_update_is_not_repeated_after_another_program_has_written_to_its_file():
    update, product = "p.h5:x p.h5:w -o p.h5:x --resume", "p.h5:x p.h5:w -o p.h5:y --resume"
    run(update)
    run(product)
    with h5py.File("p.h5", "r+") as file:
        file["w"][0, 0] += 1
        file["more"] = C
    assert "already updated" in run(update, 2)
    run(product)
    assert "already updated" in run(update, 2)
    assert_array_equal([load("p.h5")["x"], load("p.h5")["y"]], [A @ B, A @ B @ load("p.h5")["w"]])


def test_an_update_that_is_started_afresh_and_killed_is_still_due(at_call):
    run(UPDATE)
    at_call(Contiguous, "write", 1, lambda: throw(KeyboardInterrupt()))
    run(UPDATE, 130)
    for _ in range(2):
        run(f"{UPDATE} --resume")
    assert_array_equal(np.load("C.npy"), C + 2 * A @ B)


@pytest.mark.parametrize("seed", range(12))
def test_a_script_that_is_run_again_leaves_its_file_as_it_was(seed):
    chance, due = random.Random(seed), {name: integers(2, 2, seed=ord(name)) % 3 + 1 for name in "xyz"}
    save("p.h5", **due)
    script, updates = [], [(a, b, out) for a in "xyz" for b in "xyz" for out in sorted({a, b})]
    for a, b, out in chance.sample(updates, 3):
        script.append(f"p.h5:{a} p.h5:{b} -o p.h5:{out} --resume")
        run(script[-1])
        due[out] = due[a] @ due[b]
    for line in script:
        status, _, error = attempt(line)
        assert status == 0 or "already updated" in error
    np.testing.assert_equal(load("p.h5"), due)
