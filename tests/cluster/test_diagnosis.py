"""What `info` says about set-ups that no test machine has."""

import json
from dataclasses import replace

import pytest
from support.jobs import distgemm

from distgemm.cluster.gpus import Gpu
from distgemm.diagnostics.findings import Request, diagnose
from distgemm.diagnostics.inspection import RankSetup

ALL, LEFT, RIGHT = frozenset(range(16)), frozenset(range(8)), frozenset(range(8, 16))
CARDS = tuple(Gpu(f"uuid{number}", f"bus{number}", "H100", (9, 0)) for number in range(4))
VOLTA = tuple(card._replace(name="V100", capability=(7, 0)) for card in CARDS)
VERSIONS = {"distgemm": "1", "cupy-cuda13x": "14", "nvmath-python": "1", "nccl4py": "1"}
IN_JOB = {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8", "SLURM_GPUS_ON_NODE": "4"}
WHEEL = {"mpi": "MPICH Version: 5.0.2", "versions": VERSIONS | {"mpich": "5.0.2"}}
NO_GPU = {"gpus": (), "cpus_near": ()}


def job(nodes=2, each=4, **changes):
    """A sound job but for `changes`, each a value or a function of the rank."""
    setups = []
    for rank in range(nodes * each):
        cpus = frozenset(range(4 * (rank % each % 4), 4 * (rank % each % 4) + 4))
        sound = RankSetup(f"n{rank // each}", cpus, ALL, CARDS, (LEFT, LEFT, RIGHT, RIGHT), 4, 13, "srun")
        fields = {"mpi": "Open MPI v5.0.1", "versions": VERSIONS, "environment": IN_JOB} | changes
        setups.append(replace(sound, **{k: v(rank) if callable(v) else v for k, v in fields.items()}))
    return setups


def one_each(rank):
    return (CARDS[rank % 4],)


@pytest.mark.parametrize(
    "setups",
    [
        job(),
        job(cpus=ALL),
        job(gpus=VOLTA, versions={name.replace("13x", "12x"): version for name, version in VERSIONS.items()}),
        job(gpus=one_each, cpus_near=(ALL,)),
        job(installed_gpus=0, driver=None, **NO_GPU),
        job(1, environment=IN_JOB | {"NCCL_SOCKET_IFNAME": "lo"}, lockable_bytes=65536, **WHEEL),
        job(1, 1, started_by=None, environment={}, mpirun="mpirun (Open MPI) 5.0.1"),
        job(versions=WHEEL["versions"], mpi="CRAY MPICH version 8.1"),
    ],
)
def test_a_sound_job_has_no_problems(setups):
    assert diagnose(setups, Request()) == []


ALONE = {"nodes": 1, "each": 1, "started_by": None, "environment": {}}
PER_TASK = IN_JOB | {"SLURM_GPUS_PER_TASK": "1", "SLURM_GPUS_ON_NODE": "1"}


@pytest.mark.parametrize(
    ("changes", "problem", "remedy"),
    [
        (ALONE | {"mpi": None}, "no MPI library", "`mpich` extra"),
        (ALONE | WHEEL | {"mpirun": "mpirun (Open MPI) 4.1"}, "loads MPICH", "pip uninstall mpich"),
        (ALONE | {"mpirun": "HYDRA build details"}, "loads Open MPI", "MPI4PY_LIBMPI"),
        (ALONE | {"environment": IN_JOB}, "allocated 8 tasks", "srun"),
        (WHEEL, "mpich wheel", "pip uninstall mpich"),
        ({"versions": lambda rank: VERSIONS | {"distgemm": "12"[rank == 5]}}, "2 on rank 5", "one environment"),
        (
            {"gpus": lambda r: CARDS if r < 4 else tuple(g._replace(name="A100") for g in CARDS)},
            "A100, H100",
            "one kind",
        ),
        (NO_GPU | {"driver": None}, "libcuda.so.1 is missing", "--nv"),
        (NO_GPU | {"environment": {"SLURM_JOB_ID": "1"}}, "did not ask SLURM", "--gpus-per-node"),
        (NO_GPU | {"environment": {"CUDA_VISIBLE_DEVICES": ""}}, "CUDA_VISIBLE_DEVICES=''", "unset"),
        (NO_GPU, "although libcuda.so.1 loads", "nvidia-smi"),
        ({"gpus": VOLTA}, "no code for the V100", "cuda12 extra"),
        ({"gpus": VOLTA, "versions": {}}, "no cupy", "cuda12 extra"),
        ({"versions": VERSIONS | {"nvidia-nccl-cu12": "2", "nvidia-nccl-cu13": "2"}}, "NCCL is", "the same CUDA"),
        ({"driver": 11}, "supports CUDA 11", "update"),
        ({"driver": 12}, "built for CUDA 13", "cuda12 extra"),
        ({"versions": VERSIONS | {"cupy-cuda12x": "14"}}, "both CUDA 12 and 13", "cuda13 extra"),
        ({"versions": {}, "driver": 14}, "no cupy and no nvmath and no nccl4py", "cuda13 extra"),
        ({"environment": IN_JOB | {"NCCL_SOCKET_IFNAME": "lo"}}, "cannot reach other nodes", "unset"),
        ({"environment": IN_JOB | {"CUDA_LAUNCH_BLOCKING": "1"}}, "cannot overlap", "unset"),
        ({"each": 8}, "n0, n1: 8 ranks share 4 GPU(s)", "one rank for each GPU"),
        ({"gpus": CARDS[:1], "cpus": ALL}, "4 ranks share 1 GPU(s)", "CUDA_VISIBLE_DEVICES"),
        ({"gpus": CARDS[:1], "cpus": ALL, "started_by": "mpirun", "environment": PER_TASK}, "share", "use srun"),
        ({"nodes": 6, "each": 2}, "n0, n1, n2, n3 and 2 more: 2 of 4 GPUs are idle", "one rank for each GPU"),
        ({"gpus": one_each, "cpus": ALL, "is_walled_off": True}, "invalid device ordinal", "--gpus-per-node"),
        ({"cpus": frozenset({0, 8}), "job_cpus": frozenset({0, 8})}, "4 ranks share 2 CPU(s)", "--cpus-per-task"),
        ({"cpus": frozenset({0, 8})}, "the same CPUs", "bind.sh"),
        ({"cpus": lambda rank: frozenset({4 * (rank % 4)})}, "12 are idle", "bind.sh"),
        ({"cpus": lambda rank: (LEFT, RIGHT)[rank % 2]}, "far from its GPU", "bind.sh"),
        ({"cpus": LEFT, "job_cpus": LEFT}, "far from its GPU", "enforce-binding"),
        ({"lockable_bytes": 65536}, "64 KiB", "ulimit -l"),
    ],
)
def test_each_fault_is_named_once(changes, problem, remedy):
    (finding,) = diagnose(job(**changes), Request())
    assert problem in finding.problem and remedy in finding.remedy


def test_what_was_asked_for_counts():
    assert diagnose(job(each=8, versions={}), Request(backend="cpu")) == []
    assert diagnose(job(environment={"NCCL_P2P_DISABLE": "1"}), Request(transport="mpi")) == []
    assert [finding.remedy for finding in diagnose(job(cpus=ALL), Request(device=1))] == ["leave out --device"]


def test_problems_come_with_the_report_and_with_an_error():
    environment = {"SLURM_NTASKS": "4", "MPI4PY_LIBMPI": "/no/such/libmpi.so", "DISTGEMM_TRANSPORT": "mpi"}
    report = json.loads(distgemm("info", "--backend", "cpu", "--json", environment=environment).stdout)
    assert "no MPI library" in report["problems"][0]["problem"] and report["problems"][0]["remedy"]
    done = distgemm("info", "--backend", "cpu", "--transport", "nccl", environment=environment, status=2)
    assert "needs the cuda back end" in done.stderr and "no MPI library" in done.stderr and not done.stdout
