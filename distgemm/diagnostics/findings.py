"""What is wrong with a job's set-up, and how to mend it: a pure function of what its ranks found."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from distgemm.cluster import gpus, launcher
from distgemm.cluster.cuda_version import suitable_cuda
from distgemm.cluster.topology import Cpus
from distgemm.diagnostics.inspection import RankSetup
from distgemm.problem.operands import name_ranks
from distgemm.quantities import format_bytes

_BIND = "put launch/bind.sh between the launcher and the command"
_ENOUGH_LOCKABLE_BYTES = 1 << 30
_MOST_NAMED = 4


class Finding(NamedTuple):
    problem: str
    remedy: str


class Request(NamedTuple):
    """The back end, transport and GPU that the user has asked for."""

    backend: str = "auto"
    transport: str = "auto"
    device: int | None = None


def diagnose(setups: Sequence[RankSetup], request: Request) -> list[Finding]:
    """The faults of `setups`, which are in rank order. What many nodes or ranks have in common is said once."""
    nodes: dict[str, list[RankSetup]] = defaultdict(list)
    for setup in setups:
        nodes[setup.node].append(setup)
    on_nodes: dict[Finding, list[str]] = defaultdict(list)
    for node, members in nodes.items():
        for finding in dict.fromkeys(_of_a_node(members, request, len(nodes) > 1)):
            on_nodes[finding].append(node)
    placed = [Finding(f"{_some(names)}: {each.problem}", each.remedy) for each, names in on_nodes.items()]
    return [*_of_the_launch(setups, len(nodes)), *_differences(setups, request), *placed]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)


def _family(description: str) -> str | None:
    """The family of an MPI library or launcher. Those of one family can start each other's programs."""
    marks = {"Open MPI": ("Open MPI", "OpenRTE"), "MPICH": ("MPICH", "HYDRA", "Intel(R) MPI", "MVAPICH")}
    return next((family for family, words in marks.items() if any(word in description for word in words)), None)


def _of_the_launch(setups: Sequence[RankSetup], nodes: int) -> Iterator[Finding]:
    first = setups[0]
    if first.mpi is None:
        yield Finding(
            "mpi4py finds no MPI library, so distgemm runs on one rank only",
            "load your site's MPI, or install distgemm's `mpich` extra",
        )
        return
    is_wheel = "mpich" in first.versions and first.versions["mpich"].partition(".post")[0] in first.mpi.split()
    library, starter = _family(first.mpi), _family(first.mpirun or "")
    if library and starter and library != starter:
        yield Finding(
            f"mpi4py loads {library}, but the mpirun on the PATH is {starter}'s",
            "activate the environment to get the mpich wheel's mpirun, or `pip uninstall mpich` to use the site's MPI"
            if is_wheel
            else "put the right mpirun first on the PATH, or name the right libmpi.so in MPI4PY_LIBMPI",
        )
    if is_wheel and nodes > 1:
        yield Finding(
            "the mpich wheel is installed, and hides any MPI that your site has tuned for its network",
            "if the site has one, `pip uninstall mpich` and load it",
        )
    if not first.started_by and (tasks := launcher.number("SLURM_NTASKS", 1, first.environment)) > 1:
        yield Finding(f"SLURM allocated {tasks} tasks, but this process runs alone", "start it with srun or mpirun")


def _differences(setups: Sequence[RankSetup], request: Request) -> Iterator[Finding]:
    for name in dict.fromkeys(name for setup in setups for name in setup.versions):
        versions = [setup.versions.get(name, "none") for setup in setups]
        if other := next((version for version in versions if version != versions[0]), None):
            ranks = name_ranks([rank for rank, version in enumerate(versions) if version == other])
            yield Finding(
                f"{name} is {versions[0]} on rank 0, but {other} on {ranks}", "use one environment on all nodes"
            )
    models = sorted({gpu.name for setup in setups for gpu in setup.gpus})
    if len(models) > 1 and request.backend != "cpu":
        yield Finding(
            f"the GPUs differ ({_some(models)}), and all get equal work, so the slowest sets the rates",
            "ask for one kind, as with --gpus-per-node=h100:4",
        )


def _of_a_node(members: Sequence[RankSetup], request: Request, has_other_nodes: bool) -> Iterator[Finding]:
    devices: list[int | None] = [None] * len(members)
    if request.backend != "cpu":
        claims = [gpus.Claim(place, tuple(gpu.uuid for gpu in each.gpus)) for place, each in enumerate(members)]
        devices = gpus.assign(claims)
        if request.device is not None:
            devices = [request.device if request.device < len(each.gpus) else None for each in members]
        for each in members:
            yield from _of_the_software(each, request, has_other_nodes) if each.gpus else _why_no_gpu(each)
        yield from _of_the_gpus(members, devices, request)
    yield from _of_the_cores(members, devices)
    lockable = members[0].lockable_bytes
    if has_other_nodes and lockable is not None and lockable < _ENOUGH_LOCKABLE_BYTES:
        yield Finding(
            f"only {format_bytes(lockable)} of memory may be locked, and InfiniBand needs more",
            "run `ulimit -l unlimited` before the launcher, or pass srun --propagate=NONE",
        )


def _why_no_gpu(setup: RankSetup) -> Iterator[Finding]:
    if not setup.installed_gpus:
        return
    problem = f"a rank sees none of the node's {setup.installed_gpus} GPU(s)"
    if setup.driver is None:
        yield Finding(
            f"{problem}, since libcuda.so.1 is missing",
            "install the NVIDIA driver; for a container, pass --nv to Apptainer or --gpus all to Docker",
        )
    elif "SLURM_JOB_ID" in setup.environment and not launcher.number("SLURM_GPUS_ON_NODE", 0, setup.environment):
        yield Finding(f"{problem}, since the job did not ask SLURM for any", "pass --gpus-per-node=N or --gres=gpu:N")
    elif gpus.VISIBLE in setup.environment:
        yield Finding(
            f"{problem}, with {gpus.VISIBLE}={setup.environment[gpus.VISIBLE]!r}",
            "unset it, or list GPUs that `nvidia-smi -L` shows",
        )
    else:
        yield Finding(f"{problem}, although libcuda.so.1 loads", "see whether nvidia-smi works there")


def _of_the_software(setup: RankSetup, request: Request, has_other_nodes: bool) -> Iterator[Finding]:
    majors = [major for major in (12, 13) if f"cupy-cuda{major}x" in setup.versions]
    missing = [name for name in ("cupy", "nvmath", "nccl4py") if not any(name in each for each in setup.versions)]
    driver = setup.driver or 0
    oldest = min(setup.gpus, key=lambda gpu: gpu.capability)
    suitable = suitable_cuda(driver, [oldest.capability])
    remedy = f"install distgemm with its cuda{suitable} extra, in a new environment"
    if driver < 12:
        yield Finding(f"the driver supports CUDA {driver}, and distgemm needs 12 or 13", "update the NVIDIA driver")
    elif len(majors) > 1:
        yield Finding("CuPy is installed for both CUDA 12 and 13, and the two overwrite each other", remedy)
    elif majors and majors[0] > driver:
        yield Finding(f"CuPy is built for CUDA {majors[0]}, but the driver supports CUDA {driver}", remedy)
    elif majors and majors[0] > suitable:
        yield Finding(f"CuPy is built for CUDA {majors[0]}, which has no code for the {oldest.name}", remedy)
    elif {"nvidia-nccl-cu12", "nvidia-nccl-cu13"} <= set(setup.versions):
        yield Finding(
            "NCCL is installed for both CUDA 12 and 13, and the two overwrite each other",
            "in a new environment, install distgemm's extra and a PyTorch for the same CUDA",
        )
    elif missing:
        yield Finding(f"there is a GPU, but no {' and no '.join(missing)}", remedy)

    harms = {("CUDA_LAUNCH_BLOCKING", "1"): "transfers cannot overlap products"}
    if request.transport != "mpi":
        harms["NCCL_P2P_DISABLE", "1"] = "NCCL does not use NVLink"
        harms["NCCL_COMM_BLOCKING", "1"] = "NCCL waits for an absent rank with no deadline"
        if has_other_nodes:
            harms["NCCL_IB_DISABLE", "1"] = "NCCL does not use InfiniBand"
            harms["NCCL_SOCKET_IFNAME", "lo"] = "NCCL cannot reach other nodes"
    for (name, value), harm in harms.items():
        if setup.environment.get(name) == value:
            yield Finding(f"{name}={value} is set, so {harm}", "unset it, unless your site needs it")


def _of_the_gpus(members: Sequence[RankSetup], devices: Sequence[int | None], request: Request) -> Iterator[Finding]:
    users = Counter(each.gpus[device].uuid for each, device in zip(members, devices) if device is not None)
    first, seen = members[0], {gpu.uuid for each in members for gpu in each.gpus}
    granted = max(len(seen), launcher.number("SLURM_GPUS_ON_NODE", 0, first.environment))
    if users.total() > len(users):
        if request.device is not None:
            remedy = "leave out --device"
        elif first.started_by == "mpirun" and "SLURM_GPUS_PER_TASK" in first.environment:
            remedy = "mpirun's daemon gets the GPUs of one task, so ask for --gpus-per-node, or use srun"
        elif granted > len(users) or (first.installed_gpus > len(users) and "SLURM_JOB_ID" not in first.environment):
            remedy = f"the node has more, so let the ranks see them: check {gpus.VISIBLE} and --gpu-bind"
        else:
            remedy = "start one rank for each GPU"
        yield Finding(f"{users.total()} ranks share {len(users)} GPU(s), which is slow", remedy)
    elif users and granted > len(users) and first.started_by:
        yield Finding(f"{granted - len(users)} of {granted} GPUs are idle", "start one rank for each GPU")
    if first.is_walled_off and request.transport != "mpi" and len({each.gpus for each in members}) > 1:
        yield Finding(
            "SLURM walls each task off from the others' GPUs, so NCCL may fail with 'invalid device ordinal'",
            "ask for --gpus-per-node, without --gpus-per-task or --gpu-bind",
        )


def _of_the_cores(members: Sequence[RankSetup], devices: Sequence[int | None]) -> Iterator[Finding]:
    used = Cpus().union(*(each.cpus for each in members))
    granted = used.union(*(each.job_cpus for each in members))
    is_oversubscribed = any(count > len(cpus) for cpus, count in Counter(each.cpus for each in members).items())
    if len(members) > len(granted):
        yield Finding(
            f"{len(members)} ranks share {len(granted)} CPU(s), so each waits for its turn",
            "start fewer ranks, or ask for more CPUs, as with --cpus-per-task",
        )
    elif is_oversubscribed:
        yield Finding(f"some ranks are bound to the same CPUs, though the job has {len(granted)}", _BIND)
    elif len(used) == len(members) and len(granted) > 2 * len(used):
        yield Finding(f"each rank is bound to one CPU, and {len(granted) - len(used)} are idle", _BIND)
    for each, device in zip(members, devices):
        if device is not None and (near := each.cpus_near[device]) and not near & each.cpus:
            yield Finding(
                "a rank is bound to cores far from its GPU, which slows copies from the host",
                _BIND if near & granted else "ask for cores near the GPUs, as with --gres-flags=enforce-binding",
            )
