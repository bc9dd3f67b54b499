"""Which CUDA a node gets, and what `make` installs."""

import os
import sys

import pytest
from hosts import HERE, need
from support.jobs import ROOT, distgemm, launch

from distgemm.cluster.cuda_version import suitable_cuda


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    """The environment of a driver that offers CUDA 13."""
    need("cc", "make")
    folder = tmp_path_factory.mktemp("driver")
    launch("cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", HERE / "listing_driver.c")
    return {"LD_LIBRARY_PATH": str(folder), "DISTGEMM_BACKEND": "", "CUDA_VISIBLE_DEVICES": "0", "MAKEFLAGS": ""}


def test_the_oldest_card_decides():
    assert suitable_cuda(13, [(9, 0), (7, 0)]) == suitable_cuda(12, [(9, 0)]) == 12
    assert suitable_cuda(14, [(7, 5)]) == suitable_cuda(13, []) == 13


@pytest.mark.parametrize(
    ("arguments", "card", "wanted"),
    [
        (["run"], {}, [".[mpich,cuda13]"]),
        (["run"], {"LISTED_VOLTA": "1"}, [".[mpich,cuda12]"]),
        (["run", "MPI=site", "CUDA=none"], {}, ["."]),
        (["test", "MPI=site"], {}, [".[cuda13]", ".[dev,cuda13]"]),
    ],
)
def test_what_make_would_install(driver, tmp_path, arguments, card, wanted):
    command = "make", "--dry-run", f"VENV={tmp_path}/venv", f"PYTHON={sys.executable}", *arguments
    lines = launch(*command, cwd=ROOT, environment=driver | card).stdout.splitlines()
    assert [line.split('"')[1] for line in lines if "pip install" in line] == wanted


def test_a_v100_under_cuda_13_is_refused_with_the_remedy(driver, tmp_path):
    (record := tmp_path / "cupy_cuda13x-14.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: cupy-cuda13x\nVersion: 14.0\n")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    done = distgemm("info", environment=driver | {"LISTED_VOLTA": "1", "PYTHONPATH": path}, status=2)
    assert "CUDA 13 has no code for the Listed GPU" in done.stderr and done.stderr.count("cuda12 extra") == 2
