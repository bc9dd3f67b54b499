"""`run` on several ranks: random jobs, large ones, and those of the manual."""

import json
import os
import re
import sys

import numpy as np
import pytest
from support.jobs import ROOT, launch, python


@pytest.mark.parametrize(("ranks", "seeds"), [(2, (0, 40)), (3, (40, 70))])
def test_random_jobs(tmp_path, ranks, seeds):
    python("-m", "mpi4py", ROOT / "tests/support/random_file_jobs.py", *seeds, ranks=ranks, cwd=tmp_path)


@pytest.mark.parametrize("case", ["long-k", "large-result", "compressed"])
def test_ten_times_the_data_takes_no_more_private_memory(case):
    small, large = json.loads(python("-m", "benchmarks.files", "--json", case, cwd=ROOT).stdout)[case]
    assert large["data_bytes"] > 9.9 * small["data_bytes"]
    # A part's extents are powers of two, so a rank's share of one lies anywhere between 4 and 8 MiB.
    assert large["private_bytes"] < small["private_bytes"] + (8 << 20)


def test_the_manuals_file_jobs(tmp_path):
    page = (ROOT / "docs/command-line.md").read_text()
    python("-c", re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], cwd=tmp_path)
    jobs = [block for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL) if " run " in block]
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    launch("bash", "-ec", "".join(jobs).replace("-n 8", "-n 2"), cwd=tmp_path, environment={"PATH": path})
    a, b, c = (np.load(tmp_path / f"{name}.npy") for name in "ABC")
    np.testing.assert_allclose(np.load(tmp_path / "D.npy"), a @ b - c)
    np.testing.assert_allclose(np.fromfile(tmp_path / "D.raw").reshape(c.shape, order="F"), a @ b)
