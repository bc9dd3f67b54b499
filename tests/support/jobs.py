"""Whole programs, started as a user would start them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from distgemm.runtime.selection import visible_gpus

ROOT = Path(__file__).parents[2]


def has_gpu():
    backend = os.environ.get("DISTGEMM_BACKEND")
    return backend == "cuda" or (backend != "cpu" and bool(visible_gpus()))


def launch(*command, ranks=None, status=0, environment=None, cwd=None):
    launcher = ["mpirun", "-n", str(ranks)] if ranks else []
    arguments = [*launcher, *map(str, command)]
    done = subprocess.run(
        arguments, capture_output=True, text=True, timeout=240, env=os.environ | (environment or {}), cwd=cwd
    )
    assert done.returncode == status, f"{arguments} gave {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def python(*arguments, **keywords):
    return launch(sys.executable, *arguments, **keywords)


def distgemm(*arguments, **keywords):
    return python("-m", "distgemm", *arguments, **keywords)


def facts(*arguments, **keywords):
    return json.loads(distgemm(*arguments, "--json", **keywords).stdout)


def backend_for(program):
    """Under `make test-gpu`, grouped products of NumPy arrays need leave to run on the CPU."""
    return {"DISTGEMM_BACKEND": "auto"} if re.search(r"dg\.(grouped_matmul|GroupedDesc)", program.read_text()) else {}
