"""The jobs in slurm/, and the choice of GPUs, under a real SLURM."""

import json
import re
import shlex
import shutil
import sys

import numpy as np
import pytest
from hosts import NEAR, WHERE, assert_bound, need, need_namespaces, places, wait_until
from scheduler import Scheduler
from support.jobs import ROOT

slow, any_mpi = pytest.mark.slow_cluster, pytest.mark.any_mpi
JOBS, BIND = ROOT / "slurm", ROOT / "launch" / "bind.sh"
PRODUCT = "A.npy", "B.npy", "-o", "D.npy", "--verify"
BENCH = sys.executable, "-m", "distgemm", "bench", "--m", 9, "--n", 8, "--k", 7, "--json"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    need("slurmctld", "slurmd", "srun", "munged", "mpirun", "numactl")
    need_namespaces()
    with Scheduler(tmp_path_factory.mktemp("slurm")) as scheduler:
        scheduler.start()
        yield scheduler


@pytest.fixture
def slurm(cluster):
    cluster.await_idle_nodes()
    yield cluster
    cluster.run("scancel", "--user=root")


@pytest.fixture(scope="module")
def gpus(cluster):
    return cluster.pretend_gpus()


@pytest.fixture(scope="module")
def plugin(cluster):
    return "pmi2" if "HYDRA" in cluster.run("mpirun", "--version").stdout else "pmix"


def last_json(log):
    return json.loads([line for line in log.splitlines() if line.startswith("{")][-1])


def test_the_job_for_one_node(slurm, operands, tmp_path):
    right = operands(131, 67, 97)
    report = last_json(slurm.batch(JOBS / "one_node.sbatch", "run", *PRODUCT, "--json", cwd=tmp_path))
    assert report["ranks"] == 4 and np.array_equal(np.load(tmp_path / "D.npy"), right)


@slow
@any_mpi
def test_the_check_on_two_nodes(slurm, tmp_path):
    report = last_json(slurm.batch("--nodes=2", "--ntasks-per-node=1", JOBS / "check.sbatch", "--json", cwd=tmp_path))
    assert report["passed"] and report["ranks"] == 2 and list(report["link_bandwidths"]) == ["between nodes"]


@slow
@any_mpi
def test_torch_distributed_starts_under_srun_on_two_nodes(slurm, plugin):
    pytest.importorskip("torch")
    command = "--nodes=2", f"--mpi={plugin}", sys.executable, ROOT / "launch" / "torch_distributed.py"
    assert "agree on 2 ranks" in slurm.srun(*command, environment={"GLOO_SOCKET_IFNAME": "lo"}).stdout


def test_a_wrong_mpi_option_is_refused(slurm, plugin):
    for wrong in {"none", "pmi2", "pmix"} - {plugin}:
        done = slurm.srun("--ntasks=2", f"--mpi={wrong}", *BENCH, status=None)
        assert done.returncode and not done.stdout and re.search(f"distgemm: .*--mpi={plugin}", done.stderr), done


@slow
def test_a_step_of_one_task_and_tasks_that_are_meant_to_be_separate(slurm, plugin, gpus):
    assert json.loads(slurm.srun("--ntasks=1", f"--mpi={plugin}", *BENCH).stdout)["ranks"] == 1
    if plugin == "pmi2":  # Open MPI does not start at all without PMIx
        farm = "--ntasks=2", "--gres=gpu:2", "--mpi=none", "env", "-u", "SLURM_STEP_NUM_TASKS", *WHERE
        lines = slurm.srun(*farm, environment=gpus).stdout.splitlines()
        assert sorted(places(line)[0]["gpu"] for line in lines) == ["node1/0", "node1/1"]


@slow
def test_the_job_for_several_nodes_binds_its_ranks(slurm, gpus, tmp_path):
    flags = "--ntasks-per-node=2", "--gres=gpu:2"
    arguments = JOBS / "many_nodes.sbatch", "info", "--backend=cpu", "--json"
    report = last_json(slurm.batch(*flags, *arguments, cwd=tmp_path, environment=gpus))
    assert report["unmeasured"] == []
    for place, name in zip(report["placement"], ["node1/0", "node1/1", "node2/0", "node2/1"], strict=True):
        assert [bytes.fromhex(uuid).rstrip(b"\0").decode() for uuid in place["visible_gpus"]] == [name]
        assert set(map(int, re.findall(r"\d+", place["cpus"]))) & set(NEAR) == {NEAR[int(name[-1])]}


@slow
@any_mpi
def test_the_job_for_several_nodes_with_a_sites_settings(slurm, operands, tmp_path):
    copy, right = tmp_path / "a copy", operands(101, 103, 107)
    for folder in ("slurm", "launch"):
        shutil.copytree(ROOT / folder, copy / folder)
    site = (JOBS / "site.sh").read_text()
    for name, value in {"PARTITION": "other", "GPUS_PER_NODE": 0, "RANKS_PER_NODE": 1, "CPUS_PER_RANK": 3}.items():
        site = re.sub(rf"^{name}=\S*", f"{name}={value}", site, flags=re.M)
    (copy / "slurm" / "site.sh").write_text(site.replace("# module load cuda openmpi", "echo the site is set up"))
    arguments = copy / "slurm" / "many_nodes.sbatch", "run", *PRODUCT
    job = slurm.submit(*arguments, cwd=tmp_path, submitter=copy / "slurm" / "submit")
    log, fields = slurm.finish(job, tmp_path), slurm.fields(job)
    assert (fields["Partition"], fields["NumNodes"], fields["NumCPUs"]) == ("other", "2", "6")
    assert "the site is set up" in log and re.search(r"rank 1 +node2", log) and "on 2 ranks" in log
    assert np.array_equal(np.load(tmp_path / "D.npy"), right)

    (copy / "slurm" / "site.sh").write_text(site.replace("# module load cuda openmpi", "sh -c 'exit 9'"))
    assert slurm.batch(*arguments, cwd=tmp_path, status=9) == ""


@slow
@any_mpi
def test_a_job_fails_with_its_command(slurm, tmp_path):
    for job in ("one_node.sbatch", "run"), ("requeue.sbatch",):
        log = slurm.batch("--ntasks-per-node=1", JOBS / job[0], *job[1:], *PRODUCT, cwd=tmp_path, status=2)
        assert "A.npy" in log and "Requeue" not in log
    assert "usage" in slurm.batch(JOBS / "scaling.sbatch", 64, 64, cwd=tmp_path, status=2)
    log = slurm.batch(JOBS / "one_node.sbatch", cwd=tmp_path, environment={"PYTHON": "false"}, status=2)
    assert "site.sh" in log


@slow
@any_mpi
def test_the_scaling_sweep(slurm, tmp_path):
    job = slurm.submit("--ntasks-per-node=2", JOBS / "scaling.sbatch", 60, 50, 40, "--repeats=1", cwd=tmp_path)
    log, folder = slurm.finish(job, tmp_path), tmp_path / f"scaling-{job}"
    text = (folder / "table.txt").read_text()
    assert text in log and (folder / "scaling.png").read_bytes().startswith(b"\x89PNG")
    rows = [tuple(line.split()[:2]) for line in text.splitlines()[1:]]
    assert rows == [(kind, ranks) for kind in ("strong", "weak") for ranks in "124"]
    for kind, ranks in rows:
        run = json.loads((folder / f"{kind}-{ranks}.json").read_text())
        work = 2 * 60 * 50 * 40 * (int(ranks) if kind == "weak" else 1)
        assert run["ranks"] == int(ranks) and run["tflops"] * run["seconds"] * 1e12 == pytest.approx(work)


@pytest.fixture
def half_done(slurm, operands, tmp_path):
    """Submits requeue.sbatch, and holds its ranks still once they have saved a part, so the product can be short."""
    right = operands(4000, 1500, 1500)

    def submit(**environment):
        arguments = JOBS / "requeue.sbatch", *PRODUCT, "--memory-limit=1MiB", "--json"
        job = slurm.submit("--ntasks-per-node=2", *arguments, cwd=tmp_path, environment=environment)
        wait_until((tmp_path / ".D.npy.resume").exists, "a part to be saved", pause=0.005)
        slurm.run("scancel", "--signal=STOP", f"{job}.0")
        return job, right

    return submit


def await_the_warning(folder):
    wait_until(lambda: "time limit is near" in (folder / "job.log").read_text(), "the warning")
    assert not (folder / "D.npy").exists()


@slow
@any_mpi
def test_a_product_is_requeued_at_its_time_limit_and_goes_on(slurm, half_done, tmp_path):
    job, right = half_done()
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=3")
    await_the_warning(tmp_path)
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    slurm.run("scancel", "--signal=CONT", f"{job}.0")
    log = slurm.finish(job, tmp_path)
    assert slurm.fields(job)["Restarts"] == "1" and "stopped by SIGUSR1" in log
    assert 0 < last_json(log)["resumed"] < 1 and np.array_equal(np.load(tmp_path / "D.npy"), right)


@slow
@any_mpi
@pytest.mark.parametrize(("signal", "most"), [("TERM", "20"), ("USR1", "0")])
def test_no_requeue_without_the_warning_or_beyond_the_limit(slurm, half_done, tmp_path, signal, most):
    job, _ = half_done(MOST_REQUEUES=most)
    if signal == "USR1":
        slurm.run("scancel", "--batch", "--signal=USR1", job)
        await_the_warning(tmp_path)
    else:
        slurm.run("scancel", "--signal=TERM", f"{job}.0")
    slurm.run("scancel", "--signal=CONT", f"{job}.0", status=None)
    assert f"stopped by SIG{signal}" in slurm.finish(job, tmp_path, status=75)
    assert slurm.fields(job)["Restarts"] == "0" and (tmp_path / ".D.npy.resume").exists()


@slow
@any_mpi
@pytest.mark.parametrize(
    ("flags", "right"),
    [
        ("-N2 --ntasks-per-node=2 --gres=gpu:4", "node1/0 node1/1 node2/0 node2/1"),
        ("-n2 --gres=gpu:2 --gpu-bind=map_gpu:1,0", "node1/1 node1/0"),
        ("-n4 --gres=gpu:4 --gpu-bind=mask_gpu:3,12,3,12", "node1/0 node1/3 node1/1 node1/2"),
        ("-n4 --gpus-per-task=1", "node1/0 node1/1 node1/2 node1/3"),
    ],
)
def test_gpu_choice_under_srun(slurm, gpus, plugin, flags, right):
    ranks = places(slurm.srun(f"--mpi={plugin}", *flags.split(), *WHERE, environment=gpus).stdout)
    assert [rank["gpu"] for rank in ranks] == right.split()


@slow
def test_the_wrapper_under_srun(slurm, gpus, plugin):
    def ranks(flags):
        return places(slurm.srun(f"--mpi={plugin}", *flags.split(), BIND, *WHERE, environment=gpus).stdout)

    assert_bound(ranks("-n2 --gres=gpu:2"), ["node1/0", "node1/1"])
    assert_bound(ranks("-n2 --gres=gpu:2 --gpu-bind=map_gpu:1,0"), ["node1/1", "node1/0"])
    assert len({rank["gpu"] for rank in ranks("-n3 --gres=gpu:4 --gpu-bind=mask_gpu:3,12,3")}) == 3


@slow
def test_mpirun_inside_sbatch_keeps_off_another_jobs_gpus(slurm, gpus, tmp_path):
    other = slurm.submit("--nodelist=node2", "--gres=gpu:2", "--output=/dev/null", "--wrap=sleep 300", cwd=tmp_path)
    wait_until(lambda: slurm.fields(other)["JobState"] == "RUNNING", "the other job")
    plain, bound = (shlex.join(map(str, ["mpirun", "--bind-to", "none", *first, *WHERE])) for first in ((), (BIND,)))
    flags = "--nodes=2", "--ntasks-per-node=2", "--gpus-per-node=2"
    log = slurm.batch(*flags, f"--wrap={plain} >plain && {bound}", cwd=tmp_path, environment=gpus)
    right = ["node1/0", "node1/1", "node2/2", "node2/3"]
    assert [rank["gpu"] for rank in places((tmp_path / "plain").read_text())] == right
    assert_bound(places(log), right)
