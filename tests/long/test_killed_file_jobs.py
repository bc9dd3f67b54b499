"""Real jobs on several ranks, killed at seeded moments and resumed on other rank counts."""

import json
import os
import random
import signal
import sys
import time
from contextlib import suppress

import h5py
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.failing_jobs import PATIENCE, processes_in, wait_until, watched_job
from support.file_jobs import hidden_files, integers
from support.jobs import facts

M, N, K = 1100, 900, 400


def read(path):
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            return file["D"][:]
    return np.load(path) if path.suffix == ".npy" else load_file(path)["D"]


def write(path, array):
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file["D"] = array
    elif path.suffix == ".npy":
        np.save(path, array)
    else:
        save_file({"D": array}, path)


def share_saved(folder, output):
    """-1 before the job has made its partial file, and 2 once it has published it."""
    with suppress(OSError):
        record = json.loads((folder / f".{output.name}.resume").read_text())
        return 2 if record["published"] else 1 - sum(np.prod(shape) for _, shape in record["unfinished"]) / (M * N)
    return 0 if list(folder.glob(".*.part")) else -1


@pytest.mark.parametrize("seed", range(20))
def test_a_job_killed_at_any_moment_resumes_to_the_right_result(tmp_path, seed):
    chance = random.Random(seed)
    a, b, old = integers(M, K), integers(K, N), integers(M, N)
    output, in_place = tmp_path / f"D.{('npy', 'h5', 'safetensors')[seed % 3]}", seed % 2
    np.save(tmp_path / "A", a)
    np.savez_compressed(tmp_path / "B", b)
    write(output, old)
    due = a @ b + in_place * old
    arguments = ["run", "A.npy", "B.npz", "-o", output, "--verify", "--resume", *["--c", output] * in_place]

    # The moments are spread over the job's life by its own progress, which does not depend on the machine's load.
    threshold, ranks = (0, 0, 1e-9, 1e-9, 0.3, 0.3, 0.6, 1, 1, 2)[seed // 2], chance.choice([2, 3])
    with watched_job(
        [sys.executable, "-m", "distgemm", *arguments, "--memory-limit", "256KiB"], tmp_path, ranks
    ) as job:
        wait_until(lambda: share_saved(tmp_path, output) >= 0 or job.poll() is not None, "the partial file")
        victims = processes_in(tmp_path)
        deadline = time.monotonic() + PATIENCE
        while share_saved(tmp_path, output) < threshold and job.poll() is None and time.monotonic() < deadline:
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.03))
        for process in victims:
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)

    found, saved = read(output), share_saved(tmp_path, output)
    assert np.array_equal(found, old) or np.array_equal(found, due)
    report = facts(*arguments, ranks=chance.choice([count for count in (1, 2, 3) if count != ranks]), cwd=tmp_path)
    np.testing.assert_array_equal(read(output), due)
    assert report["resumed"] == pytest.approx(np.clip(saved, 0, 1))
    assert hidden_files(tmp_path) == [f".{output.name}.resume"] * in_place
