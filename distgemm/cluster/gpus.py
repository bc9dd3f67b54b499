"""The GPUs that a rank sees, and which of them it takes."""

import ctypes
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from distgemm.cluster import launcher
from distgemm.cluster.cuda_version import compute_capability, offered_cuda
from distgemm.errors import UnsupportedError

VISIBLE = "CUDA_VISIBLE_DEVICES"
USE_THE_CPU = "To use the CPU instead, pass backend='cpu' or set DISTGEMM_BACKEND=cpu"
_CUDA_ERROR_NO_DEVICE, _CUDA_ERROR_STUB_LIBRARY = 100, 34


class Gpu(NamedTuple):
    uuid: str  # numbers cannot tell GPUs apart: under --gpus-per-task every rank's is number 0
    bus: str
    name: str
    capability: tuple[int, int]


class Claim(NamedTuple):
    """A rank's place on its node, and the UUIDs of the GPUs that it may take."""

    place: int
    uuids: tuple[str, ...]


def _load_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def driver_version() -> int | None:
    """The newest major version of CUDA that the driver supports."""
    return offered_cuda(driver) if (driver := _load_driver()) else None


def visible() -> list[Gpu]:
    """In CUDA's order. Asks the driver itself, so that a GPU is noticed even when CuPy is missing or broken."""
    if not (driver := _load_driver()):
        return []
    _mend_forwarded_list()
    status, count, device = driver.cuInit(0), ctypes.c_int(), ctypes.c_int()
    if status in (_CUDA_ERROR_NO_DEVICE, _CUDA_ERROR_STUB_LIBRARY):
        return []
    _check(status or driver.cuDeviceGetCount(ctypes.byref(count)))
    # Only the second version tells the MIG instances of one card apart.
    get_uuid = getattr(driver, "cuDeviceGetUuid_v2", None) or driver.cuDeviceGetUuid
    found = []
    for ordinal in range(count.value):
        uuid, bus, name = (ctypes.create_string_buffer(size) for size in (16, 32, 256))
        _check(driver.cuDeviceGet(ctypes.byref(device), ordinal) or get_uuid(uuid, device))
        _check(driver.cuDeviceGetPCIBusId(bus, len(bus), device) or driver.cuDeviceGetName(name, len(name), device))
        texts = uuid.raw.hex(), bus.value.decode().lower(), name.value.decode(errors="replace")
        found.append(Gpu(*texts, compute_capability(driver, ordinal)))
    return found


def _check(status: int) -> None:
    if status:
        raise UnsupportedError(f"the NVIDIA driver fails to start, with CUDA error {status}. {USE_THE_CPU}")


def _mend_forwarded_list() -> None:
    mine = launcher.local_rank()
    if "SLURM_JOB_GPUS" in os.environ and mine and not mine.is_srun and (found := launcher.daemon(mine.variable)):
        os.environ.update(list_of_this_node(os.environ, found[1]))


def list_of_this_node(rank: Mapping[str, str], daemon: Mapping[str, str]) -> dict[str, str]:
    """What to change in a rank's environment, given that of mpirun's daemon on its node.

    Inside sbatch, MPICH's mpirun copies the first node's list of GPUs to all nodes, where it may name another job's.
    The daemon still has the list that SLURM made for this node.
    """
    copied, granted = rank.get(VISIBLE), daemon.get(VISIBLE)
    if not (copied and granted) or copied != rank.get("SLURM_JOB_GPUS") or granted != daemon.get("SLURM_STEP_GPUS"):
        return {}
    return {} if set(granted.split(",")) <= set(copied.split(",")) else {VISIBLE: granted}


def assign(claims: Sequence[Claim]) -> list[int | None]:
    """For the ranks of one node, the index of each one's GPU among its own `uuids`, or None where it has none.

    The busiest GPU gets as few ranks as can be, and within that a rank keeps its first choice. The place alone would
    not do: under --gpu-bind, ranks 0 and 2 may see the same two GPUs.
    """
    holders: dict[str, list[int]] = defaultdict(list)

    def choices(rank: int) -> tuple[str, ...]:
        place, uuids = claims[rank]
        first = launcher.device_for(place, len(uuids))
        return uuids[first:] + uuids[:first]

    def seat(rank: int, limit: int, tried: set[str]) -> bool:
        """Takes a GPU with room, or one where a holder can move on: an augmenting path."""
        options = [uuid for uuid in choices(rank) if uuid not in tried]
        tried.update(options)
        for uuid in options:
            if len(holders[uuid]) < limit:
                holders[uuid].append(rank)
                return True
        for uuid in options:
            for index, other in enumerate(holders[uuid]):
                if seat(other, limit, tried):
                    holders[uuid][index] = rank
                    return True
        return False

    waiting, limit = [rank for rank, claim in enumerate(claims) if claim.uuids], 0
    while waiting:
        limit += 1
        waiting = [rank for rank in waiting if not seat(rank, limit, set())]
    taken = {rank: claims[rank].uuids.index(uuid) for uuid, ranks in holders.items() for rank in ranks}
    return [taken.get(rank) for rank in range(len(claims))]
