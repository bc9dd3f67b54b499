"""Lets pytest run on every rank at once: one report, and no hang after a failure on one rank."""

import io
import os
import sys
import time

import pytest

pytest.register_assert_rewrite("support")
_PATIENCE_AFTER_FAILURE = 20
_REPORTING = pytest.StashKey()


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    os.environ.setdefault("DISTGEMM_TIMEOUT", "90")
    if config.getoption("--only-mpi") or config.getoption("--with-mpi"):
        from mpi4py import MPI

        config.stash[_REPORTING] = MPI.COMM_WORLD.Dup()
        config.option.no_summary = MPI.COMM_WORLD.rank > 0
        if MPI.COMM_WORLD.rank > 0:
            config.get_terminal_writer()._file = io.StringIO()


def pytest_collection_modifyitems(items):
    from support.jobs import has_gpu

    for item in () if has_gpu() else items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.when != "call" or not item.get_closest_marker("mpi"):
        return report
    comm = item.config.stash[_REPORTING]
    barrier, start = comm.Ibarrier(), time.monotonic()
    while not barrier.Test():
        time.sleep(0.0005)
        if report.failed and time.monotonic() - start > _PATIENCE_AFTER_FAILURE:
            print(
                f"\nrank {comm.rank} alone failed {item.nodeid}:\n{report.longreprtext}",
                file=sys.__stderr__,
                flush=True,
            )
            comm.Abort(1)
    failures = comm.allgather(report.longreprtext if report.failed else None)
    if not report.failed and any(failures):
        rank = next(rank for rank, text in enumerate(failures) if text)
        report.outcome, report.longrepr = "failed", f"on rank {rank}:\n{failures[rank]}"
    return report
