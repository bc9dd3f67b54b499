"""A rank's set-up: its cores, GPUs, launcher and software, read without putting a GPU to use."""

import errno
import os
import platform
import resource
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from distgemm import __version__
from distgemm.cluster import binding, gpus, launcher, topology
from distgemm.cluster.gpus import Gpu
from distgemm.cluster.topology import Cpus
from distgemm.errors import UnsupportedError

_PACKAGES = (
    "numpy",
    "mpi4py",
    "mpich",
    "ml_dtypes",
    "cupy",
    "cupy-cuda12x",
    "cupy-cuda13x",
    "nvmath-python",
    "nccl4py",
    "nvidia-nccl-cu12",
    "nvidia-nccl-cu13",
)
_VARIABLES = (
    *("SLURM_JOB_ID", "SLURM_NTASKS", "SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_TASK", gpus.VISIBLE),
    *("CUDA_LAUNCH_BLOCKING", "NCCL_P2P_DISABLE", "NCCL_IB_DISABLE", "NCCL_SOCKET_IFNAME", "NCCL_COMM_BLOCKING"),
)


@dataclass(frozen=True)
class RankSetup:
    node: str
    cpus: Cpus
    job_cpus: Cpus  # what the launcher had to give on this node
    gpus: tuple[Gpu, ...] = ()
    cpus_near: tuple[Cpus, ...] = ()  # the CPUs near each GPU
    installed_gpus: int = 0
    driver: int | None = None  # the major version of CUDA that it supports
    started_by: str | None = None  # "srun" or "mpirun"
    is_walled_off: bool = False  # from the other tasks' GPUs, by SLURM's device cgroups
    mpi: str | None = None  # the library's own description
    mpirun: str | None = None  # what `mpirun --version` prints; only a lone process asks
    lockable_bytes: int | None = None  # None if unlimited, or without InfiniBand
    versions: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)


def _versions() -> dict[str, str]:
    versions = {"distgemm": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _mpirun_version() -> str | None:
    with suppress(OSError, subprocess.TimeoutExpired):
        if path := shutil.which("mpirun"):
            command = [path, "--version"]
            return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=20).stdout
    return None


def _lockable_bytes() -> int | None:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return limit if limit != resource.RLIM_INFINITY and any(Path("/sys/class/infiniband").glob("*")) else None


def _is_denied_a_gpu() -> bool:
    for device in Path("/dev").glob("nvidia[0-9]*"):
        try:
            os.close(os.open(device, os.O_RDONLY))
        except OSError as error:
            if error.errno == errno.EPERM:
                return True
    return False


def inspect_rank() -> RankSetup:
    found: list[Gpu] = []
    with suppress(UnsupportedError):  # a context reports a driver that fails
        found = gpus.visible()
    local_rank, mpi = launcher.local_rank(), launcher.load_mpi()
    return RankSetup(
        node=launcher.node_name(),
        cpus=Cpus(os.sched_getaffinity(0)),
        job_cpus=binding.job_cpus(local_rank),
        gpus=tuple(found),
        cpus_near=tuple(topology.cpus_near(gpu.bus) for gpu in found),
        installed_gpus=topology.installed_gpus(),
        driver=gpus.driver_version(),
        is_walled_off=binding.srun_binds_gpus(os.environ) and _is_denied_a_gpu(),
        started_by=None if local_rank is None else "srun" if local_rank.is_srun else "mpirun",
        mpi=mpi and mpi.Get_library_version(),
        mpirun=None if local_rank else _mpirun_version(),
        lockable_bytes=_lockable_bytes(),
        versions=_versions(),
        environment={name: os.environ[name] for name in _VARIABLES if name in os.environ},
    )
