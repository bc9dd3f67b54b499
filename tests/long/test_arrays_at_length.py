"""Arrays, gradients and DTensors on more ranks, with more seeds."""

import pytest
from support.jobs import ROOT, python


@pytest.mark.parametrize(("part", "ranks"), [("views", 4), ("gradients", 3), ("dtensors", 3), ("dtensors", 4)])
def test_on_ranks(part, ranks):
    python("-m", "pytest", "-q", "-x", "--only-mpi", "-k", part, ROOT / "tests/long/arrays_on_ranks.py", ranks=ranks)


def test_distgemm_does_not_import_pytorch():
    python(
        "-c",
        "import sys, distgemm as dg; dg.zeros((2, 2), dg.Sharded(0)).T @ [1.0, 2]; assert 'torch' not in sys.modules",
    )
