"""One rank's fault ends the others' call, and then the job. tests/long has each fault at each moment."""

import pytest
from support.failing_jobs import NEVER, UNNOTICED, check_the_others_are_told, run_with_fault

NCCL = {"DISTGEMM_BACKEND": "cuda", "DISTGEMM_TRANSPORT": "nccl"}
GRACE = 10  # seconds to ask who is alive and to abort, on a busy machine


def test_an_error_in_mid_call_is_named_without_waiting_for_the_timeout(tmp_path):
    pattern = r"rank 1 failed in multiply \(RuntimeError: the device fell off the bus\); rank \d gave up in"
    own, _ = check_the_others_are_told(tmp_path, "error", "multiply", NEVER, pattern)
    assert own == "RuntimeError: the device fell off the bus"


def test_a_rank_that_exits_early_is_named_without_waiting_for_the_timeout(tmp_path):
    check_the_others_are_told(tmp_path, "exit", "call", NEVER, "rank 1 closed the context or exited")


def test_a_stopped_rank_is_named_at_the_timeout(tmp_path):
    check_the_others_are_told(tmp_path, "stopped", "multiply", 1, r"waited 1 s .* in \w+.*, and rank 1 did not answer")


@pytest.mark.parametrize(
    ("transport", "timeout"),
    [("mpi", 2), pytest.param("nccl", 10, marks=pytest.mark.gpu)],
    ids=["over-mpi", "over-nccl"],
)
def test_a_rank_stopped_inside_a_product_on_a_grid(tmp_path, transport, timeout):
    """Over NCCL each rank has several communicators to abort, and a kernel that is stuck on one of them."""
    pattern, environment = f"waited {timeout} s .* rank 1 did not answer", {"DISTGEMM_TRANSPORT": transport}
    check_the_others_are_told(tmp_path, "stopped", "multiply", timeout, pattern, ranks=4, environment=environment)
    for rank in (0, 2, 3):
        assert float((tmp_path / f"{rank}.seconds").read_text()) < timeout + GRACE


@pytest.mark.gpu
@pytest.mark.parametrize("moment", ["nccl", "first-multiply", "multiply", "call"])
def test_an_absent_rank_over_nccl(tmp_path, moment):
    check_the_others_are_told(tmp_path, "absent", moment, 20, "waited 20 s .* rank 1 did not answer", environment=NCCL)


@pytest.mark.gpu
@pytest.mark.parametrize("moment", ["nccl", "first-multiply", "multiply"])
def test_an_error_on_one_rank_over_nccl(tmp_path, moment):
    check_the_others_are_told(tmp_path, "interrupted", moment, NEVER, "rank 1 failed in", environment=NCCL)


@pytest.mark.gpu
def test_a_killed_rank_over_nccl(tmp_path):
    outcomes, _ = run_with_fault(tmp_path, "killed", "multiply", NEVER, environment=NCCL)
    assert all(outcome.startswith("CommunicationError") for outcome in outcomes.values())


@pytest.mark.gpu
def test_a_killed_rank_over_nccl_that_the_launcher_misses(tmp_path):
    pattern = "rank 1 did not answer"
    check_the_others_are_told(tmp_path, "killed", "multiply", 20, pattern, wrapper=UNNOTICED, environment=NCCL)
