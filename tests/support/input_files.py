"""Fixtures and checks for tests of input files. A result is compared with NumPy's product of what was saved."""

import os
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from distgemm.outofcore import job as engine
from distgemm.outofcore.files import npy
from support.file_jobs import attempt, hidden_files, integers, run

A, B = integers(13, 7), integers(7, 11)
Z = A + 1j * integers(13, 7, seed=1)
SQUARE = integers(7, 7)  # which would also fit transposed


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("A", A)
    np.save("B", B)
    yield
    assert not [name for name in hidden_files(tmp_path) if not name.endswith(".resume")]


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    """Small arrays take the paths of large ones: scratch files, many blocks, and maps into archives."""
    if request.param == "large":
        monkeypatch.setattr(engine, "_LOADED_BYTES", 0)
        monkeypatch.setattr(npy, "_ALWAYS_DECODED", 0)
        for name, module in list(sys.modules.items()):
            if name.startswith("distgemm.outofcore.files.") and hasattr(module, "BLOCK_ELEMENTS"):
                monkeypatch.setattr(module, "BLOCK_ELEMENTS", 10)


as_if_large = pytest.mark.parametrize("any_size", ["large"], indirect=True)


def gives(line, due):
    """Checks the result of a job, and returns its notes."""
    status, _, notes = attempt(f"{line} -o D.npy --verify")
    assert status == 0, notes
    assert_array_equal(np.load("D.npy"), due, strict=True)
    return notes


def reads_as(address, expected, flags=""):
    return gives(f"{address} B.npy {flags}", expected @ B)


def refuses(line, message, status=2):
    before = sorted(os.listdir())
    assert message in run(line if " -o " in line else f"{line} B.npy -o D.npy", status)
    assert sorted(os.listdir()) == before
