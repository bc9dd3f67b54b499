"""What the launcher and the node say about this process, and the start of MPI."""

import os
import socket
from collections.abc import Mapping
from typing import Any

from distgemm.errors import ArgumentError, CommunicationError

# SLURM_NTASKS is no sign of a parallel job: plain `python` in a batch script sees it too.
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
# mpirun's own come first, because under mpirun inside sbatch SLURM_LOCALID is 0 on every rank.
_LOCAL_RANK_VARIABLES = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "PALS_LOCAL_RANKID", "SLURM_LOCALID")
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")
_LOCAL_SIZE_VARIABLES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "PALS_LOCAL_SIZE")


def _first_number(names: tuple[str, ...], environment: Mapping[str, str]) -> tuple[str, int] | None:
    return next(((name, int(environment[name])) for name in names if environment.get(name, "").isdecimal()), None)


def is_first_rank() -> bool:
    """Without starting MPI."""
    return not (_first_number(_RANK_VARIABLES, os.environ) or ("", 0))[1]


def check_world(size: int, environment: Mapping[str, str] = os.environ) -> None:
    """Refuses to be one of N separate one-rank jobs, which would each do all the work and write all the output."""
    name, launched = _first_number(_SIZE_VARIABLES, environment) or ("", 1)
    if size == 1 and launched > 1:
        raise CommunicationError(
            f"{launched} tasks were launched ({name}), but MPI sees a world of 1, so each would run alone. Under "
            "srun, pass the option that suits the MPI library: --mpi=pmi2 for MPICH, --mpi=pmix for Open MPI. "
            "Otherwise use the mpirun of the MPI library that mpi4py loads"
        )


def load_mpi() -> Any:
    """mpi4py's MPI module, or None for a lone process on a machine without an MPI library."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        if (_first_number(_SIZE_VARIABLES, os.environ) or ("", 1))[1] > 1:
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
    if comm is None:
        check_world(mpi.COMM_WORLD.size if mpi else 1)
        return mpi and mpi.COMM_WORLD
    if mpi is None or not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise ArgumentError(f"comm is {comm!r}; pass an mpi4py intracommunicator that this rank is part of")
    return comm


def node_name() -> str:
    return socket.gethostname()


def place_on_node(nodes: list[str], rank: int, is_whole_job: bool) -> tuple[int, int]:
    """This rank's number among the job's ranks on its node, and their count.

    A sub-communicator does not see the job's other ranks, so there the launcher's word counts.
    """
    place, count = nodes[:rank].count(nodes[rank]), nodes.count(nodes[rank])
    if not is_whole_job:
        place = (_first_number(_LOCAL_RANK_VARIABLES, os.environ) or ("", place))[1]
        count = (_first_number(_LOCAL_SIZE_VARIABLES, os.environ) or ("", count))[1]
    return place, count


def device_for(place: int, visible_devices: int) -> int:
    """A task that is shown one GPU uses that one, whatever its place."""
    return place % visible_devices
