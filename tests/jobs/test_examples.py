"""The examples and the launch script run."""

import sys
from importlib.util import find_spec

import pytest
from support.jobs import ROOT, backend_for, launch, python


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_example(example):
    if "import torch" in example.read_text() and not find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    assert python(example, ranks=4 if "cyclic" in example.name else 2, environment=backend_for(example)).stdout


def test_the_launch_script():
    command = sys.executable, "-m", "distgemm", "bench", "--m", 9, "--n", 8, "--k", 7
    done = launch(ROOT / "launch" / "local.sh", *command, environment={"RANKS": "3", "PYTHON": sys.executable})
    assert "on 3 ranks" in done.stdout
