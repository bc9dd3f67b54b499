"""`run` on several ranks: random jobs, large ones, and those of the manual."""

import json
import os
import re
import signal
import sys

import numpy as np
import pytest
from support.file_jobs import run
from support.jobs import ROOT, facts, launch, python

from distgemm.outofcore.files.arrays import Contiguous


@pytest.mark.parametrize(("ranks", "seeds"), [(2, (0, 40)), (3, (40, 70))])
def test_random_jobs(tmp_path, ranks, seeds):
    python("-m", "mpi4py", ROOT / "tests/support/random_file_jobs.py", *seeds, ranks=ranks, cwd=tmp_path)


@pytest.mark.parametrize("case", ["large-result", "compressed"])
def test_ten_times_the_data_takes_no_more_private_memory(case):
    small, large = json.loads(python("-m", "benchmarks.files", "--json", case, cwd=ROOT).stdout)[case]
    assert large["data_bytes"] > 9.9 * small["data_bytes"]
    # A part's extents are powers of two, so a rank's share of one lies anywhere between 4 and 8 MiB.
    assert large["private_bytes"] < small["private_bytes"] + (8 << 20)


def test_reproducible_bits_survive_ranks_memory_and_a_stop(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    # The later rows span a wide range, so a call that sees them needs other moduli than one that does not.
    a, b = random.standard_normal((4300, 6)), random.standard_normal((6, 1000))
    a[4200:] *= np.exp(8 * random.standard_normal((100, 6)))
    np.savez(tmp_path / "x", a=a, b=b)
    job = "x.npz:a x.npz:b --reproducible --resume"
    assert facts("run", *job.split(), "-o", "whole.npy", ranks=3, cwd=tmp_path)["parts"] == 2

    write = Contiguous.write
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Contiguous, "write", lambda *given: (write(*given), signal.raise_signal(signal.SIGUSR1)))
    run(f"{job} -o stopped.npy --memory-limit 64MiB", 75)
    assert facts("run", *job.split(), "-o", "stopped.npy", "--split", "k", ranks=2, cwd=tmp_path)["parts"] == 1
    assert (tmp_path / "stopped.npy").read_bytes() == (tmp_path / "whole.npy").read_bytes()


@pytest.mark.parametrize("name", ["D.npy", "D.h5", "D.safetensors"])
def test_an_output_that_the_system_refuses_leaves_the_old_one(tmp_path, name):
    np.save(tmp_path / "A", np.ones((5000, 2)))
    (tmp_path / name).write_bytes(b"old")
    job = f"ulimit -f 100000; exec {sys.executable} -m distgemm run A.npy A.npy --trans-b T -o {name} --backend cpu"
    error = launch("bash", "-c", job, cwd=tmp_path, status=1).stderr
    assert f"cannot write {name}" in error and "File too large" in error and "Traceback" not in error
    assert sorted(os.listdir(tmp_path)) == ["A.npy", name] and (tmp_path / name).read_bytes() == b"old"


def test_the_manuals_file_jobs(tmp_path):
    page = (ROOT / "docs/command-line.md").read_text()
    python("-c", re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], cwd=tmp_path)
    jobs = [block for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL) if " run " in block]
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    launch("bash", "-ec", "".join(jobs).replace("-n 8", "-n 2"), cwd=tmp_path, environment={"PATH": path})
    a, b, c = (np.load(tmp_path / f"{name}.npy") for name in "ABC")
    np.testing.assert_allclose(np.load(tmp_path / "D.npy"), a @ b - c)
    np.testing.assert_allclose(np.fromfile(tmp_path / "D.raw").reshape(c.shape, order="F"), a @ b)
