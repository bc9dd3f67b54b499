"""Long use leaves memory, file handles, threads and communicators flat."""

import json
import os
import subprocess
import sys

import pytest
from support.jobs import ROOT

CPU = {"DISTGEMM_BACKEND": "cpu", "DISTGEMM_TRANSPORT": "mpi"}
# Above the noise of allocators and of bounded caches that are still filling, and below one small leak a step.
# MPICH takes three handles for a communicator, and frees the last one only when the next is closed.
ALLOWED = {"communicators": 9, "file handles": 0, "threads": 0, "host bytes": 3 << 20, "python blocks": 4000}
ALLOWED_ON_GPU = ALLOWED | {"host bytes": 32 << 20, "device bytes": 8 << 20}


def excess(arguments, environment, allowed):
    command = ["mpirun", "-n", "2", sys.executable, ROOT / "tests/support/endurance.py", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1500, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    growth = json.loads(done.stdout.splitlines()[-1])
    assert growth.keys() == allowed.keys()
    return {name: amount for name, amount in growth.items() if amount > allowed[name]}


@pytest.mark.parametrize("arguments", ["calls 700 10000", "shapes 3000 20000", "contexts 40 200"])
def test_nothing_grows(arguments):
    assert excess(arguments, CPU, ALLOWED) == {}


def test_a_leak_would_be_seen():
    assert excess("leak 1 20", CPU, ALLOWED).keys() >= {"communicators", "file handles", "host bytes"}


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["nccl", "mpi"])
@pytest.mark.parametrize("arguments", ["calls 700 10000", "shapes 3000 20000", "contexts 40 200"])
def test_nothing_grows_on_the_gpu(arguments, transport):
    assert excess(arguments, {"DISTGEMM_BACKEND": "cuda", "DISTGEMM_TRANSPORT": transport}, ALLOWED_ON_GPU) == {}
