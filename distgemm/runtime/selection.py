"""Which engine and which transport a context gets. Back ends are imported here and nowhere sooner."""

import ctypes
import importlib.util
import sys
from dataclasses import replace
from functools import cache
from typing import cast

from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.model.capabilities import TensorCoreCapabilities
from distgemm.model.machine import Machine
from distgemm.runtime.launcher import device_for
from distgemm.runtime.protocols import Engine, Transport
from distgemm.runtime.team import Team

_CUDA_ERROR_NO_DEVICE, _CUDA_ERROR_STUB_LIBRARY = 100, 34
_USE_THE_CPU = "To use the CPU instead, pass backend='cpu' or set DISTGEMM_BACKEND=cpu"


def visible_gpus() -> int:
    """Asks the driver itself, so that a GPU is noticed even when CuPy is missing or broken."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status not in (0, _CUDA_ERROR_NO_DEVICE, _CUDA_ERROR_STUB_LIBRARY):
        raise UnsupportedError(f"the NVIDIA driver fails to start, with CUDA error {status}. {_USE_THE_CPU}")
    return count.value


def make_engine(backend: str, device: int | None, place: int, threads: int) -> Engine:
    gpus = 0 if backend == "cpu" else visible_gpus()
    if not gpus:
        if backend == "cuda":
            raise UnsupportedError("backend is 'cuda', but this rank sees no GPU; check CUDA_VISIBLE_DEVICES")
        if device is not None:
            raise ArgumentError(f"GPU {device} was asked for, or holds an operand, but the back end is cpu")
        from distgemm.backends.cpu.engine import CpuEngine

        return CpuEngine(threads)
    if device is not None and device >= gpus:
        raise ArgumentError(f"device is {device}, but this rank sees {gpus} GPUs, numbered from 0")
    try:
        from distgemm.backends.cuda.engine import CudaEngine

        return CudaEngine(device_for(place, gpus) if device is None else device, threads)
    except Exception as error:
        raise UnsupportedError(
            f"this rank sees {gpus} GPUs but cannot use them ({type(error).__name__}: {error}). Install distgemm "
            f"with the extra that suits the driver, cuda12 or cuda13. {_USE_THE_CPU}"
        ) from error


def current_capabilities() -> TensorCoreCapabilities:
    if not visible_gpus():
        return TensorCoreCapabilities()
    try:
        from distgemm.backends.cuda.card import current_card
    except ImportError as error:
        raise UnsupportedError(f"a GPU is present, but {error}; install distgemm's cuda12 or cuda13 extra") from error
    return current_card().capabilities


def make_transport(transport: str, team: Team, engine: Engine, memories: list[tuple[str, str]]) -> Transport:
    """`memories` has each rank's node and GPU."""
    from distgemm.backends.transport.mpi import MpiTransport

    if engine.name == "cpu":
        if transport == "nccl":
            raise UnsupportedError("transport 'nccl' needs the cuda back end; on the CPU use 'mpi'")
        return MpiTransport(team)

    shares_gpu = len(set(memories)) < len(memories)
    if transport == "mpi" or (transport == "auto" and shares_gpu):
        from distgemm.backends.transport.staged import Device, StagedTransport

        if transport == "auto" and team.rank == 0:
            _say_once(
                f"{team.size} ranks share {len(set(memories))} GPU(s), so data moves through MPI and the host; "
                "NCCL is used when each rank has a GPU of its own"
            )
        return StagedTransport(MpiTransport(team), cast(Device, engine))

    if shares_gpu and len({node for node, _ in memories}) > 1:
        raise UnsupportedError("NCCL can share a GPU on one node only; use one rank a GPU, or transport='mpi'")
    if not all(team.share(lambda: importlib.util.find_spec("nccl") is not None)):
        raise UnsupportedError("nccl4py is missing; install distgemm's cuda12 or cuda13 extra, or use transport='mpi'")
    from distgemm.backends.transport.nccl import NcclTransport

    return NcclTransport(team, shares_gpu)


def with_transport(machine: Machine, transport: str) -> Machine:
    """Device buffers that go through MPI cross the host link twice."""
    if transport == "nccl" or not machine.has_device:
        return machine
    return replace(machine, link_latency=60e-6, link_bandwidth=4e9, network_latency=70e-6, network_bandwidth=3e9)


@cache
def _say_once(note: str) -> None:
    print(f"distgemm: {note}", file=sys.stderr, flush=True)
