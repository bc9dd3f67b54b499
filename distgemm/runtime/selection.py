"""Which engine and which transport a context gets. Back ends are imported here and nowhere sooner."""

import importlib.util
import sys
from dataclasses import replace
from functools import cache
from typing import cast

from distgemm.backends.protocols import Engine, Transport
from distgemm.cluster import gpus
from distgemm.cluster.capabilities import TensorCoreCapabilities
from distgemm.cluster.cuda_version import NEWEST, suitable_cuda
from distgemm.cluster.machine import Machine
from distgemm.comm.team import Team
from distgemm.errors import ArgumentError, UnsupportedError

_gpu_in_the_job: list[int] = []  # as last chosen with all of the job's ranks in sight


def visible_gpus() -> int:
    return len(gpus.visible())


def choose_gpu(team: Team, backend: str, device: int | None, nodes: list[str], place: int, is_whole_job: bool) -> int:
    """All ranks call this together. A smaller communicator knows less, so there a rank keeps the GPU that it had."""
    fixed = device if device is not None or is_whole_job else next(iter(_gpu_in_the_job), None)

    def claim() -> gpus.Claim:
        uuids = () if backend == "cpu" else tuple(gpu.uuid for gpu in gpus.visible())
        return gpus.Claim(place, uuids if fixed is None else uuids[fixed : fixed + 1])

    claims = team.allgather_checked(claim, "the start of a context")
    if fixed is not None:
        return fixed
    neighbours = [rank for rank, node in enumerate(nodes) if node == nodes[team.rank]]
    chosen = gpus.assign([claims[rank] for rank in neighbours])[neighbours.index(team.rank)]
    if is_whole_job and chosen is not None:
        _gpu_in_the_job[:] = [chosen]
    return chosen or 0


def make_engine(backend: str, device: int | None, chosen: int, threads: int) -> Engine:
    """`device` is the GPU that the caller asked for, and `chosen` the one to take otherwise."""
    count = 0 if backend == "cpu" else visible_gpus()
    if not count:
        if backend == "cuda":
            raise UnsupportedError("backend is 'cuda', but this rank sees no GPU; check CUDA_VISIBLE_DEVICES")
        if device is not None:
            raise ArgumentError(f"GPU {device} was asked for, or holds an operand, but the back end is cpu")
        from distgemm.backends.cpu.engine import CpuEngine

        return CpuEngine(threads)
    if device is not None and device >= count:
        raise ArgumentError(f"device is {device}, but this rank sees {count} GPUs, numbered from 0")
    device = chosen if device is None else device
    _check_cuda_serves(gpus.visible()[device])
    try:
        from distgemm.backends.cuda.startup import creating_context

        with creating_context(device):
            from distgemm.backends.cuda.engine import CudaEngine
        return CudaEngine(device, threads)
    except Exception as error:
        raise UnsupportedError(
            f"this rank sees {count} GPUs but cannot use them ({type(error).__name__}: {error}). Install distgemm "
            "with the extra that suits the driver and the card, cuda12 or cuda13; `distgemm info` tells which. "
            f"{gpus.USE_THE_CPU}"
        ) from error


def _check_cuda_serves(gpu: gpus.Gpu) -> None:
    """A driver may offer a CUDA whose libraries have no code for its card, and they would fail only in a product."""
    if (needed := suitable_cuda(NEWEST, [gpu.capability])) < NEWEST:
        from importlib import metadata

        if any(metadata.distributions(name=f"cupy-cuda{NEWEST}x")):
            raise UnsupportedError(
                f"the installed CUDA {NEWEST} has no code for the {gpu.name}, whatever its driver offers. Install "
                f"distgemm with its cuda{needed} extra, in a new environment. {gpus.USE_THE_CPU}"
            )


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
    from distgemm.comm.mpi import MpiTransport

    if engine.name == "cpu":
        if transport == "nccl":
            raise UnsupportedError("transport 'nccl' needs the cuda back end; on the CPU use 'mpi'")
        return MpiTransport(team)

    shares_gpu = len(set(memories)) < len(memories)
    if transport == "mpi" or (transport == "auto" and shares_gpu):
        from distgemm.comm.staged import Device, StagedTransport

        if transport == "auto" and team.rank == 0:
            _say_once(
                f"{team.size} ranks share {len(set(memories))} GPU(s), so data moves through MPI and the host; "
                "NCCL is used when each rank has a GPU of its own"
            )
        return StagedTransport(MpiTransport(team), cast(Device, engine))

    if shares_gpu and len({node for node, _ in memories}) > 1:
        raise UnsupportedError("NCCL can share a GPU on one node only; use one rank a GPU, or transport='mpi'")
    if not all(team.allgather_checked(lambda: importlib.util.find_spec("nccl") is not None)):
        raise UnsupportedError("nccl4py is missing; install distgemm's cuda12 or cuda13 extra, or use transport='mpi'")
    from distgemm.backends.cuda.engine import CudaEngine
    from distgemm.backends.cuda.pools import make_room
    from distgemm.comm.nccl import NcclTransport

    nccl = NcclTransport(team, shares_gpu, make_room)
    cast(CudaEngine, engine).transport_bytes = nccl.device_bytes
    return nccl


def with_transport(machine: Machine, transport: str) -> Machine:
    """Device buffers that go through MPI cross the host link twice."""
    if transport == "nccl":
        return machine.over_nccl()
    if not machine.has_device:
        return machine
    return replace(machine, link_latency=60e-6, link_bandwidth=4e9, network_latency=70e-6, network_bandwidth=3e9)


@cache
def _say_once(note: str) -> None:
    print(f"distgemm: {note}", file=sys.stderr, flush=True)
