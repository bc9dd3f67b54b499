"""A rank's GPU, cores and memory, chosen before it starts. launch/placement.py is the way in.

The ranks cannot talk yet, so each works out the shares of all ranks on its node and takes its own.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from distgemm.cluster import gpus, launcher, topology
from distgemm.cluster.launcher import LocalRank
from distgemm.cluster.topology import Cpus


def share_cores(cores: Sequence[Cpus], nears: Sequence[Cpus]) -> list[Cpus]:
    """Whole cores for each rank, given the CPUs near each one's GPU, or an empty set where that does not matter.

    No rank gets more than an even share, which leaves enough for those with no near core in the job.
    """
    everything, quota = Cpus().union(*cores), len(cores) // len(nears)
    if not quota:
        return [near & everything or everything for near in nears]
    free, shares = list(cores), {}
    for near in sorted(dict.fromkeys(nears), key=lambda near: len(near & everything)):
        ranks = [rank for rank, other in enumerate(nears) if other == near]
        close = [core for core in free if core & near]
        count = min(quota, max(len(close) // len(ranks), 1))
        for index, rank in enumerate(ranks):
            if mine := close[index * count : (index + 1) * count]:
                shares[rank] = mine
                free = [core for core in free if core not in mine]
    for rank in range(len(nears)):
        if rank not in shares:
            shares[rank], free = free[:quota], free[quota:]
    return [Cpus().union(*shares[rank]) for rank in range(len(nears))]


def choose(
    seat: LocalRank, nears: Sequence[Cpus], cores: Sequence[Cpus], own: Cpus, is_partial: bool
) -> tuple[int | None, Cpus]:
    """A rank's GPU, or None to leave its list alone, and its CPUs.

    `nears` has the CPUs near each GPU that it sees, `cores` those of the job on this node, and `own` what the launcher
    gave it. With `is_partial` the other ranks see other GPUs, so their shares cannot be worked out here.
    """
    if nears and not is_partial:
        devices = [launcher.device_for(place, len(nears)) for place in range(seat.neighbours)]
        return devices[seat.place], share_cores(cores, [nears[device] for device in devices])[seat.place]
    near, everything = Cpus().union(*nears), Cpus().union(*cores)
    if near and not everything <= near:
        return None, own & near or own
    return None, share_cores(cores, [Cpus()] * seat.neighbours)[seat.place]


def srun_binds_gpus(environment: Mapping[str, str]) -> bool:
    """As --gpu-bind and --gpus-per-task make it do."""
    bindings = [environment.get(name, "") for name in ("SLURMD_TRES_BIND", "SLURM_TRES_BIND")]
    return any("gpu:" in binding and "none" not in binding for binding in bindings)


def sees_part_of_the_gpus(seat: LocalRank, count: int, environment: Mapping[str, str]) -> bool:
    granted = launcher.number("SLURM_GPUS_ON_NODE", 0, environment)
    return seat.is_srun and (count < granted or srun_binds_gpus(environment))


def srun_cpus(environment: Mapping[str, str]) -> Cpus:
    """All that srun has bound the tasks of this node to."""
    if not environment.get("SLURM_CPU_BIND_TYPE", "").startswith("mask_cpu"):
        return Cpus()
    with suppress(ValueError):
        masks = [int(mask.partition("*")[0], 16) for mask in environment.get("SLURM_CPU_BIND_LIST", "").split(",")]
        return Cpus(cpu for mask in masks for cpu in range(mask.bit_length()) if mask >> cpu & 1)
    return Cpus()


def job_cpus(seat: LocalRank | None) -> Cpus:
    """What the launcher had to give on this node. It may have bound this rank to less, and without regard to GPUs."""
    own = Cpus(os.sched_getaffinity(0))
    if seat and seat.is_srun:
        return own | srun_cpus(os.environ)
    if seat and (daemon := launcher.daemon(seat.variable)):
        return own | os.sched_getaffinity(daemon[0])
    return own


def _usable_gpus() -> list[gpus.Gpu]:
    return [] if os.environ.get("DISTGEMM_BACKEND", "").lower() == "cpu" else gpus.visible()


def prefix() -> list[str]:
    """The words that go before a rank's command."""
    if not (seat := launcher.local_rank()):
        print("distgemm: no launcher that bind.sh knows started this process, so it stays unbound", file=sys.stderr)
        return []
    own, found = Cpus(os.sched_getaffinity(0)), _usable_gpus()
    os.sched_setaffinity(0, job_cpus(seat))  # Linux drops what lies outside this process's cpuset
    cores = topology.cores_of(Cpus(os.sched_getaffinity(0)))
    nears = [topology.cpus_near(gpu.bus) for gpu in found]
    device, cpus = choose(seat, nears, cores, own, sees_part_of_the_gpus(seat, len(found), os.environ))
    words = []
    if device is not None:
        entry = os.environ[gpus.VISIBLE].split(",")[device].strip() if gpus.VISIBLE in os.environ else device
        words += ["env", f"{gpus.VISIBLE}={entry}"]
    words += ["taskset", "--cpu-list", topology.format_list(cpus)]
    # Preferred and not bound, so that a rank which outgrows its domain is not killed. Containers may forbid either.
    if (memory := topology.memory_near(cpus)) is not None and shutil.which("numactl"):
        prefer = ["numactl", f"--preferred={memory}", "--"]
        if not subprocess.run([*prefer, "true"], capture_output=True).returncode:
            words += prefer
    return words


def ranks_for_node() -> int:
    return len(_usable_gpus() or topology.cores_of(job_cpus(launcher.local_rank())))
