"""Calls that are captured into a CUDA graph."""

from distgemm.errors import UnsupportedError
from distgemm.runtime.executable import Executable


def check_capturable(executable: Executable | None, is_planned: bool, blocking: bool, checks_replicas: bool) -> None:
    """Refuses a call that would wait for the GPU, or do work on the host that a replay would leave out.

    `executable` is None where the call has not been compiled yet.
    """
    if not is_planned:
        reason = "it has no plan to keep its workspace; make one with `plan`"
    elif blocking:
        reason = "it waits for its result; make the plan with MatmulOptions(blocking=False)"
    elif executable is None or not executable.has_run:
        reason = "the plan has not run yet with such strides and scalars; make the same call once before the capture"
    elif executable.select:
        reason = "the guard of an emulated or reproducible product reads the data on the host; use a native product"
    elif executable.has_host_operands or executable.executor.engine.device is None:
        reason = "it has arrays on the host; pass arrays on the GPU"
    elif executable.executor.program.transfers and executable.executor.transport.name != "nccl":
        reason = "its data moves through MPI and the host; use transport='nccl'"
    elif checks_replicas and executable.replicas:
        reason = "check_replicas='always' reads the data on the host; use 'first'"
    else:
        return
    raise UnsupportedError(f"this call cannot be captured in a CUDA graph, because {reason}")
