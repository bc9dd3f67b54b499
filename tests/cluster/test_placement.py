"""Which GPU, cores and memory a rank gets, as functions of what it sees."""

import random
from collections import Counter
from itertools import product
from types import SimpleNamespace

import pytest

import distgemm as dg
from distgemm.cluster import binding, gpus, launcher, topology
from distgemm.cluster.launcher import LocalRank
from distgemm.runtime import selection

LEFT, RIGHT = frozenset([*range(4), *range(8, 12)]), frozenset([*range(4, 8), *range(12, 16)])
CORES = [frozenset({core, core + 8}) for core in range(8)]  # two sockets of four cores with two threads
ANYWHERE = frozenset()


def taken(*views):
    chosen = gpus.assign([gpus.Claim(place, tuple(view)) for place, view in enumerate(views)])
    return "".join("-" if index is None else view[index] for view, index in zip(views, chosen))


@pytest.mark.parametrize(
    ("views", "right"),
    [
        pytest.param(["ABCD"] * 4, "ABCD", id="--gres"),
        pytest.param(["ABCD"] * 2, "AB", id="fewer ranks than GPUs"),
        pytest.param(["ABC"] * 8, "ABCABCAB", id="more ranks than GPUs"),
        pytest.param(["A", "B", "C", "D"], "ABCD", id="--gpus-per-task=1"),
        pytest.param(["AB", "AB", "CD", "CD"], "ABCD", id="--gpu-bind=closest, tasks in blocks"),
        pytest.param(["AB", "CD", "AB", "CD"], "ADBC", id="--gpu-bind=closest, tasks dealt out to sockets"),
        pytest.param(["AB", "BC", "CD", "A"], "BCDA", id="a chain of ranks makes room"),
        pytest.param(["AB", "BA"], "AB", id="one pair in two orders"),
        pytest.param(["AB", "", "AB"], "A-B", id="a rank without a GPU"),
    ],
)
def test_gpu_choice(views, right):
    assert taken(*views) == right


def test_no_other_choice_loads_the_gpus_more_evenly():
    def loads(choice):
        return sorted(Counter(choice).values(), reverse=True)

    draw = random.Random(7)
    for _ in range(400):
        views = [draw.sample("ABCD", draw.randint(1, 3)) for _ in range(draw.randint(1, 7))]
        assert loads(taken(*views)) == min(map(loads, product(*views))), views


@pytest.fixture
def choose(monkeypatch):
    """One rank's choice, where the ranks see `views`."""
    monkeypatch.setattr(selection, "_gpu_in_the_job", [])

    def choose(rank, views, nodes, *, place=None, device=None):
        places = [nodes[:each].count(node) for each, node in enumerate(nodes)] if place is None else [place]
        monkeypatch.setattr(gpus, "visible", lambda: [gpus.Gpu(uuid, "", "", (9, 0)) for uuid in views[rank]])
        claims = [gpus.Claim(each, tuple(view)) for each, view in zip(places, views)]
        team = SimpleNamespace(
            rank=rank, allgather_checked=lambda work, _: [*claims[:rank], work(), *claims[rank + 1 :]]
        )
        return selection.choose_gpu(team, "auto", device, list(nodes), places[rank], place is None)

    return choose


def test_each_node_counts_its_gpus_from_zero(choose):
    assert [choose(rank, ["ABCD", "ABCD", "EFGH", "EFGH"], "xxyy") for rank in range(4)] == [0, 1, 0, 1]
    assert [choose(rank, ["ABCD", "EFGH", "ABCD", "EFGH"], "xyxy") for rank in range(4)] == [0, 0, 1, 1]


def test_a_smaller_communicator_goes_by_the_launcher_until_the_whole_job_has_chosen(choose):
    assert choose(0, ["AB"], "x", place=2) == 0
    assert choose(2, ["AB", "CD", "AB", "CD"], "xxxx") == 1
    assert choose(0, ["AB"], "x", place=2) == 1
    assert choose(0, ["AB"], "x", place=2, device=0) == 0


def variables(text):
    return dict(word.split("=", 1) for word in text.split())


@pytest.mark.parametrize(
    ("text", "right"),
    [
        ("SLURM_LOCALID=1 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=4(x3),2", (1, 4)),
        ("SLURM_LOCALID=1 SLURM_NODEID=3 SLURM_STEP_TASKS_PER_NODE=4(x3),2", (1, 2)),
        ("SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=1 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=3", (2, 3)),
        ("SLURM_LOCALID=0 OMPI_COMM_WORLD_LOCAL_RANK=3 OMPI_COMM_WORLD_LOCAL_SIZE=8", (3, 8)),
        ("SLURM_LOCALID=0 SLURM_NODEID=0 SLURM_NTASKS=4", None),
        ("MPI_LOCALRANKID=-1 SLURM_STEP_TASKS_PER_NODE=?", None),
    ],
)
def test_what_launchers_say(text, right):
    seat = launcher.local_rank(variables(text))
    assert (seat and seat[:2]) == right


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("SLURM_STEP_NUM_TASKS=4", "--mpi=pmi2"),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=5000 SLURM_PROCID=1", "--mpi=pmi2"),
        ("SLURM_STEP_NUM_TASKS=1 PMI_SIZE=4 MPI_LOCALRANKID=0", "Use the mpirun"),
        ("OMPI_COMM_WORLD_SIZE=2", "Use the mpirun"),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=5000 SLURM_PROCID=0", None),
        ("SLURM_STEP_NUM_TASKS=4 PMI_SIZE=1", None),
        ("SLURM_NTASKS=4", None),
    ],
)
def test_a_world_of_one(text, remedy):
    if remedy:
        with pytest.raises(dg.CommunicationError, match=remedy):
            launcher.check_world(1, variables(text))
    else:
        assert launcher.check_world(1, variables(text)) is None


@pytest.mark.parametrize(
    ("copied", "granted", "step", "right"),
    [
        pytest.param("0,1", "2,3", "2,3", "2,3", id="the first node's list names another job's GPUs"),
        pytest.param("0,1", "0,1", "2,3", None, id="SLURM renumbers the GPUs"),
        pytest.param("0,1", "0", "0", None, id="the daemon has one of the job's GPUs"),
        pytest.param("1", "2,3", "2,3", None, id="the user or a wrapper chose"),
    ],
)
def test_a_list_of_gpus_that_mpirun_copied(copied, granted, step, right):
    rank = {gpus.VISIBLE: copied, "SLURM_JOB_GPUS": "0,1"}
    assert gpus.list_of_this_node(rank, {gpus.VISIBLE: granted, "SLURM_STEP_GPUS": step}).get(gpus.VISIBLE) == right


@pytest.mark.parametrize(
    ("cores", "nears", "right"),
    [
        (CORES, [RIGHT, RIGHT, LEFT, LEFT], ["4-5,12-13", "6-7,14-15", "0-1,8-9", "2-3,10-11"]),
        (CORES, [RIGHT], ["4-7,12-15"]),
        (CORES, [LEFT, LEFT, LEFT], ["0,8", "1,9", "2,10"]),
        (CORES, [ANYWHERE] * 2, ["0-3,8-11", "4-7,12-15"]),
        (CORES[:4], [RIGHT, LEFT], ["2-3,10-11", "0-1,8-9"]),
        (CORES[3:], [LEFT, LEFT, RIGHT, RIGHT], ["3,11", "6,14", "4,12", "5,13"]),
        (CORES[3:5], [LEFT, RIGHT, ANYWHERE], ["3,11", "4,12", "3-4,11-12"]),
    ],
)
def test_shares_of_cores(cores, nears, right):
    assert [topology.format_list(cpus) for cpus in binding.share_cores(cores, nears)] == right


def test_shares_are_whole_cores_of_the_job_and_never_overlap():
    draw = random.Random(11)
    for _ in range(500):
        cores = draw.sample(CORES, draw.randint(1, 8))
        nears = draw.choices([LEFT, RIGHT, LEFT | RIGHT, ANYWHERE, CORES[5]], k=draw.randint(1, len(cores)))
        shares = binding.share_cores(cores, nears)
        assert all(shares) and max(Counter(cpu for share in shares for cpu in share).values()) == 1
        assert all(share == frozenset().union(*(core for core in cores if core & share)) for share in shares)


def test_gpus_that_srun_dealt_out_are_left_as_they_are():
    seat, everything = LocalRank(1, 4, "SLURM_LOCALID"), LEFT | RIGHT
    assert binding.sees_part_of_the_gpus(seat, 2, {"SLURM_GPUS_ON_NODE": "4"})
    assert binding.sees_part_of_the_gpus(seat, 1, {"SLURM_TRES_BIND": "gres/gpu:per_task:1"})
    assert not binding.sees_part_of_the_gpus(seat, 4, {"SLURM_GPUS_ON_NODE": "4", "SLURMD_TRES_BIND": "gpu:none"})
    assert binding.choose(seat, [RIGHT, RIGHT], CORES, everything, True) == (None, RIGHT)
    assert binding.choose(seat, [RIGHT], CORES, CORES[0], True) == (None, CORES[0])
    assert binding.choose(seat, [everything], CORES, everything, True) == (None, CORES[2] | CORES[3])
    assert binding.choose(seat, [LEFT, RIGHT], CORES, CORES[0], False) == (1, CORES[4] | CORES[5])


def test_the_cores_of_a_step():
    assert binding.srun_cpus(variables("SLURM_CPU_BIND_TYPE=mask_cpu: SLURM_CPU_BIND_LIST=0x03,0xC0*2")) == {0, 1, 6, 7}
    assert not binding.srun_cpus(variables("SLURM_CPU_BIND_TYPE=map_cpu: SLURM_CPU_BIND_LIST=3,5"))
    assert not binding.srun_cpus(variables("SLURM_CPU_BIND_TYPE=mask_cpu: SLURM_CPU_BIND_LIST="))


def test_a_node_whose_sockets_number_their_cores_in_turn(tmp_path):
    files = {f"devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)} | {
        "devices/system/node/online": "0-1",
        "devices/system/node/has_memory": "1",
        "devices/system/node/node0/cpulist": "0,2,4,6",
        "devices/system/node/node1/cpulist": "1,3,5,7",
        "bus/pci/devices/card/local_cpulist": "1,3,5,7",
        "bus/pci/devices/card/vendor": "0x10de",
        "bus/pci/devices/card/class": "0x030200",
        "bus/pci/devices/switch/vendor": "0x10de",
        "bus/pci/devices/switch/class": "0x068000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert topology.cores_of(frozenset(range(7)), tmp_path) == [{0, 4}, {2, 6}, {1, 5}, {3}]
    assert topology.cpus_near("card", tmp_path) == {1, 3, 5, 7} and not topology.cpus_near("absent", tmp_path)
    assert [topology.memory_near(frozenset(cpus), tmp_path) for cpus in ({1, 5}, {0}, {0, 1})] == [1, None, None]
    assert topology.installed_gpus(tmp_path) == 1
    assert topology.cores_of(frozenset({0, 1}), tmp_path / "absent") == [{0}, {1}]
