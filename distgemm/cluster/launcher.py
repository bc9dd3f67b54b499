"""What the launcher and the node say about this process, and the start of MPI."""

import ctypes
import os
import re
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from distgemm.errors import ArgumentError, CommunicationError
from distgemm.layout.layouts import Replicated
from distgemm.problem.call import Settings

# mpirun's variables come first in each list: inside sbatch, SLURM's describe mpirun's daemon and not the rank.
# SLURM_NTASKS is no sign of a parallel job: plain `python` in a batch script sees it too.
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")
_SEAT_VARIABLES = {
    "OMPI_COMM_WORLD_LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_RANK": "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALRANKID": "MPI_LOCALNRANKS",
    "PALS_LOCAL_RANKID": "PALS_LOCAL_SIZE",
}
# The variables for the size and the rank under torchrun and its kin, Horovod's Gloo launcher, Flux and jsrun.
_OTHER_LAUNCHERS = {
    "WORLD_SIZE": "RANK",
    "HOROVOD_SIZE": "HOROVOD_RANK",
    "FLUX_JOB_SIZE": "FLUX_TASK_RANK",
    "JSM_NAMESPACE_SIZE": "JSM_NAMESPACE_RANK",
}
_SRUN = "SLURM_LOCALID"
_SRUN_REMEDY = (
    "Pass srun the --mpi option that suits the MPI library: --mpi=pmi2 for MPICH, --mpi=pmix for Open MPI "
    "(`srun --mpi=list` shows what the site has)"
)
_MPIRUN_REMEDY = "Use the mpirun of the MPI library that mpi4py loads; `distgemm info`, run alone, compares the two"

# Set while a C host that runs no MPI opens a context.
without_mpi: ContextVar[bool] = ContextVar("without_mpi", default=False)


class LocalRank(NamedTuple):
    """A rank's number among those that the launcher started on its node, and their count."""

    place: int
    neighbours: int
    variable: str  # the one that gave the place

    @property
    def is_srun(self) -> bool:
        return self.variable == _SRUN


def _first_number(names: tuple[str, ...], environment: Mapping[str, str]) -> tuple[str, int] | None:
    return next(((name, int(environment[name])) for name in names if environment.get(name, "").isdecimal()), None)


def number(name: str, default: int, environment: Mapping[str, str] = os.environ) -> int:
    return (_first_number((name,), environment) or (name, default))[1]


def is_first_rank() -> bool:
    """Without starting MPI."""
    return not (_first_number(_RANK_VARIABLES, os.environ) or ("", 0))[1]


def local_rank(environment: Mapping[str, str] = os.environ) -> LocalRank | None:
    """None for a process that no launcher started, which a batch script is too."""
    if found := _first_number(tuple(_SEAT_VARIABLES), environment):
        name, place = found
        return LocalRank(place, max(number(_SEAT_VARIABLES[name], 0, environment), place + 1), name)
    # Such as "4(x3),2": three nodes of four tasks, then one of two.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))]
    place, node = number(_SRUN, 0, environment), number("SLURM_NODEID", 0, environment)
    return LocalRank(place, max(counts[node], place + 1), _SRUN) if node < len(counts) else None


def daemon(variable: str) -> tuple[int, dict[str, str]] | None:
    """The id and environment of the launcher's process on this node: the nearest ancestor without a rank's variable."""
    process = os.getppid()
    with suppress(OSError):
        while process:
            entries = os.fsdecode(Path(f"/proc/{process}/environ").read_bytes()).split("\0")
            environment = {name: value for name, _, value in (entry.partition("=") for entry in entries)}
            if variable not in environment:
                return process, environment
            process = int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return None


def _launched(environment: Mapping[str, str]) -> tuple[str, int]:
    """How many processes the launcher started, and the variable that says so."""
    name, count = _first_number(_SIZE_VARIABLES, environment) or ("", 1)
    # `srun -n 4 --pty bash` leaves one shell, whose commands are rightly alone.
    is_terminal = "SLURM_PTY_PORT" in environment and number("SLURM_PROCID", 0, environment) == 0
    return name, 1 if is_terminal and name == "SLURM_STEP_NUM_TASKS" else count


def _remedy(environment: Mapping[str, str]) -> str:
    mine = local_rank(environment)
    is_srun = mine.is_srun if mine else "SLURM_STEP_NUM_TASKS" in environment
    return _SRUN_REMEDY if is_srun else _MPIRUN_REMEDY


def check_world(size: int, environment: Mapping[str, str] = os.environ) -> None:
    """Refuses to be one of N separate one-rank jobs, which would each do all the work and write all the output."""
    name, launched = _launched(environment)
    if size == 1 and launched > 1:
        raise CommunicationError(
            f"{launched} tasks were launched ({name}), but MPI sees a world of 1, so each would run alone. "
            f"{_remedy(environment)}. For tasks that are meant to be separate, pass comm=MPI.COMM_SELF or unset {name}"
        )


def _launched_without_mpi() -> tuple[str, int]:
    """How many processes a launcher that knows nothing of MPI started, and what says so."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return "torch.distributed", distributed.get_world_size()
    names = tuple(size for size, rank in _OTHER_LAUNCHERS.items() if rank in os.environ)
    return _first_number(names, os.environ) or ("", 1)


def check_layouts(settings: Settings) -> None:
    """For a world of one rank: refuses layouts that would take one process's piece for the whole array."""
    source, launched = _launched_without_mpi()
    layouts = settings.a_layout, settings.b_layout, settings.c_layout, settings.out_layout
    if launched > 1 and (spread := [layout for layout in layouts if not isinstance(layout, Replicated)]):
        raise CommunicationError(
            f"{launched} processes were launched ({source}), but MPI sees a world of 1, so under {spread[0]} each "
            "would take its piece for the whole array. Start them with mpirun or srun; launch/torch_distributed.py "
            "in distgemm's source shows how to start torch.distributed there. For a separate product in each "
            "process, pass comm=MPI.COMM_SELF"
        )


@contextmanager
def _remedy_if_fatal() -> Iterator[None]:
    """Under the wrong launcher MPI_Init may end the process, so a child stands by to say what to do."""
    with ExitStack() as stack:
        if local_rank() and "mpi4py.MPI" not in sys.modules and not hasattr(ctypes.CDLL(None), "MPI_Init"):
            note = f"distgemm: MPI did not start. {_remedy(os.environ)}"
            command = ["/bin/sh", "-c", 'read -r _ || printf "%s\\n" "$0" >&2', note]
            with suppress(OSError):  # an image without a shell
                stack.callback(subprocess.Popen(command, stdin=subprocess.PIPE).communicate, b"\n")
        yield


def load_mpi() -> Any:
    """mpi4py's MPI module, or None for a lone process on a machine without an MPI library."""
    if without_mpi.get():
        return None
    try:
        with _remedy_if_fatal():
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        if _launched(os.environ)[1] > 1:
            raise CommunicationError(
                f"mpi4py found no MPI library ({str(error).splitlines()[0]}); load your site's MPI, or install "
                "distgemm with its `mpich` extra"
            ) from error
        return None
    if not MPI.Is_initialized() or MPI.Is_finalized():
        state = "already finalised" if MPI.Is_finalized() else "not initialised, and mpi4py.rc leaves that to you"
        raise CommunicationError(f"MPI is {state}; call distgemm between MPI.Init and MPI.Finalize")
    return MPI


def communicator(comm: Any) -> Any:
    mpi = load_mpi()
    if comm is not None and (mpi is None or not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL):
        raise ArgumentError(f"comm is {comm!r}; pass an mpi4py intracommunicator that this rank is part of")
    if mpi is None:
        return None
    if comm != mpi.COMM_SELF:
        check_world(mpi.COMM_WORLD.size)
    return mpi.COMM_WORLD if comm is None else comm


def stands_for_job(comm: Any) -> bool:
    """Whether MPI sees this process alone, although the caller has not said that it is meant to be."""
    mpi = load_mpi()
    return not without_mpi.get() and (mpi is None or (mpi.COMM_WORLD.size == 1 and comm != mpi.COMM_SELF))


def node_name() -> str:
    return socket.gethostname()


def place_on_node(nodes: list[str], rank: int, is_whole_job: bool) -> tuple[int, int]:
    """This rank's number among the job's ranks on its node, and their count.

    A sub-communicator, or a task with a world of its own, does not see the others, so there the launcher's word counts.
    """
    if (not is_whole_job or len(nodes) == 1) and (mine := local_rank()):
        return mine.place, mine.neighbours
    return nodes[:rank].count(nodes[rank]), nodes.count(nodes[rank])


def device_for(place: int, visible_devices: int) -> int:
    """A rank's first choice. A task that is shown one GPU uses that one, whatever its place."""
    return place % visible_devices
