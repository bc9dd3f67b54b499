"""With CLUSTER_TESTS=all, which .ci/cluster sets, the slow tests run too and a skip is a failure."""

import os

import numpy as np
import pytest

_RUNS_ALL = os.environ.get("CLUSTER_TESTS") == "all"


def pytest_configure(config):
    config.addinivalue_line("markers", "slow_cluster: runs only with CLUSTER_TESTS=all")
    config.addinivalue_line("markers", "any_mpi: one MPI library is enough for it")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow_cluster") and not _RUNS_ALL:
            item.add_marker(pytest.mark.skip(reason="slow; CLUSTER_TESTS=all runs it"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and _RUNS_ALL:
        report.outcome, report.longrepr = "failed", f"may not be skipped: {report.longrepr[-1]}"
    return report


@pytest.fixture
def operands(tmp_path):
    """Writes A.npy and B.npy of small integers, and returns their exact product."""

    def write(m, n, k):
        draw = np.random.default_rng(m)
        a, b = (draw.integers(-9, 10, shape).astype(np.float64) for shape in ((m, k), (k, n)))
        np.save(tmp_path / "A.npy", a)
        np.save(tmp_path / "B.npy", b)
        return a @ b

    return write
