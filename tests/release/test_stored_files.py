"""A machine file and cache entries that 0.1.0 wrote. Its tuning entry is from an H100."""

import json
import shutil

import numpy as np
import pytest
from releases import FIRST
from support.jobs import facts

import distgemm as dg
from distgemm.backends.cuda.cublaslt import tuning_cache
from distgemm.backends.cuda.jit import kernel_cache


@pytest.fixture
def tuning_entry(tmp_path, monkeypatch):
    """Makes a copy of the release's cache the user's."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(shutil.copytree(FIRST / "cache", tmp_path / "cache")))
    (path,) = (FIRST / "cache").glob("distgemm/tuning-v1/*.json")
    return json.loads(path.read_text())


def test_the_machine_file_opens_whole():
    from distgemm.cluster.machine import load_machine

    stored, machine = json.loads((FIRST / "machine.json").read_text()), load_machine(FIRST / "machine.json")
    del stored["format"], stored["version"]
    assert {name: getattr(machine, name) for name in stored} == stored


def test_the_machine_file_serves_a_product():
    flags = "--backend", "cpu", "--transport", "mpi", "--machine", FIRST / "machine.json"
    assert facts("bench", "--m", 5, "--n", 6, "--k", 7, *flags)["verified"] is True


def test_the_caches_are_read(tuning_entry):
    assert tuning_cache.load(tuning_entry["key"]) == (55, 11, 1, 0, 0, 0, 31, 0, 0)
    assert kernel_cache.load("a kernel's source") == bytes(range(256))


@pytest.mark.gpu
def test_autotune_finds_its_earlier_choice(tuning_entry):
    import cupy
    from nvmath.bindings import cublasLt

    card = cupy.cuda.runtime.getDeviceProperties(0)
    scope = f"{card['name'].decode()}, {card['multiProcessorCount']} SMs, cuBLASLt {cublasLt.get_version()}:"
    if not tuning_entry["key"].startswith(scope):
        pytest.skip("the entry is for another card or another cuBLAS")
    a, b = cupy.ones((96, 160), np.float32), cupy.ones((160, 224), np.float32)
    with dg.plan(a, b, options=dg.MatmulOptions(algo="autotune")) as plan:
        assert "took its choice from the cache" in plan.explain()
        assert (plan(a, b) == 160).all()
