"""The scripts in launch/ on this node, and the guard against separate one-rank jobs."""

import json
import re
import subprocess
import sys
import tomllib

import pytest
from hosts import WHERE, Host, assert_bound, need, need_namespaces, places
from support.jobs import ROOT, distgemm, launch, python

from distgemm.cluster import gpus, topology

LAUNCH = ROOT / "launch"


@pytest.fixture
def host(tmp_path):
    need_namespaces()
    need("mpirun", "numactl")
    with Host("localhost", tmp_path, {}) as host:
        host.environment["OMPI_MCA_oob_tcp_if_include"] = "lo"
        yield host


def test_the_wrapper_overrides_what_mpirun_bound_and_keeps_to_the_list_of_gpus(host):
    environment = host.pretend_gpus() | {"CUDA_VISIBLE_DEVICES": "2,1"}
    done = host.run("mpirun", "--bind-to", "core", "-n", 2, LAUNCH / "bind.sh", *WHERE, environment=environment)
    assert_bound(places(done.stdout), ["localhost/2", "localhost/1"])


@pytest.mark.slow_cluster
def test_local_starts_a_rank_for_each_gpu_or_core(host):
    show = "sh", "-c", 'echo "$CUDA_VISIBLE_DEVICES/$(grep Cpus_allowed_list /proc/self/status | cut -f2)"'
    on_cores = host.run(LAUNCH / "local.sh", *show).stdout.split()
    cores = host.run("lscpu", "--parse=CORE").stdout.splitlines()
    assert len(on_cores) == len(set(on_cores)) <= len({line for line in cores if line[0] != "#"})
    assert sum(len(topology.parse_list(line)) for line in on_cores) == int(host.run("nproc").stdout)
    environment = host.pretend_gpus() | {"OMPI_MCA_rmaps_base_oversubscribe": "1"}
    on_gpus = host.run(LAUNCH / "local.sh", *show, environment=environment).stdout.split()
    assert sorted(line[0] for line in on_gpus) == ["0", "1", "2", "3"]


def test_without_a_launcher_the_wrapper_says_so_and_runs_the_command_as_it_is():
    done = launch(LAUNCH / "bind.sh", "printf", "%s|", "a b", "", "*", environment={"PYTHON": sys.executable})
    assert done.stdout == "a b||*|" and "unbound" in done.stderr


@pytest.fixture
def hostfile(tmp_path):
    """Runs hosts.sh with an mpirun that only prints its arguments."""
    (tmp_path / "mpirun").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "mpirun").chmod(0o755)

    def hostfile(text, status=0):
        (tmp_path / "hosts").write_bytes(text.encode())
        environment = {"PATH": f"{tmp_path}:/usr/bin:/bin", "PYTHON": sys.executable}
        return launch(LAUNCH / "hosts.sh", tmp_path / "hosts", "true", environment=environment, status=status)

    return hostfile


@pytest.mark.parametrize(
    "text",
    [
        "b.site:2\na-1:3\n",
        "\ufeff# GPUs\r\n\r\n  b.site\tslots=2  # new\r\na-1 slots=3 max_slots=8",
        "b.site\na-1\na-1\nb.site\na-1\n",
    ],
)
def test_forms_of_a_host_file(hostfile, text):
    assert hostfile(text).stdout.startswith("-hosts b.site:2,a-1:3 -n 5 ")


@pytest.mark.parametrize("line", ["a:0", "a:-1", "a:two", "a 4", "a slots=", "-oProxy=x", "a;b", "a:99999999999"])
def test_a_bad_line_is_named(hostfile, line):
    done = hostfile(f"good:1\n{line}\n", status=2)
    assert f"line 2: '{line}'" in done.stderr and not done.stdout


def test_a_host_that_does_not_answer_gets_no_guessed_count(hostfile):
    example = re.search(r"```text\n(.*?)```", (ROOT / "docs" / "clusters.md").read_text(), re.S)[1]
    assert "gpu01 did not say" in hostfile(example, status=2).stderr


def test_an_empty_or_absent_host_file(hostfile):
    assert "lists no host" in hostfile("# none\n", status=2).stderr
    assert "cannot read" in launch(LAUNCH / "hosts.sh", "/no/such/file", "true", status=2).stderr


def test_the_container_definition_names_files_and_extras_that_exist():
    text, project = (LAUNCH / "distgemm.def").read_text(), tomllib.loads((ROOT / "pyproject.toml").read_text())
    files = re.findall(r"^    (\S+) /opt/distgemm/", text, re.M)
    assert project["project"]["readme"] in files and all((ROOT / name).exists() for name in files)
    extras = re.search(r"distgemm\[(.*)\]", text)[1].replace("{{ CUDA }}", "13").split(",")
    assert set(extras) <= set(project["project"]["optional-dependencies"])


def test_the_guard_covers_the_world_by_name_and_spares_comm_self():
    code = """
from mpi4py import MPI
import distgemm as dg, pytest
assert dg.Context(MPI.COMM_SELF).size == 1
for comm in None, MPI.COMM_WORLD, MPI.COMM_WORLD.Dup():
    with pytest.raises(dg.CommunicationError, match="4 tasks were launched"):
        dg.Context(comm)
print("refused")
"""
    assert python("-c", code, environment={"SLURM_STEP_NUM_TASKS": "4"}).stdout == "refused\n"


@pytest.mark.slow_cluster
@pytest.mark.any_mpi
def test_a_sweep_with_a_failed_run_still_gets_its_table_and_plot(tmp_path):
    run = {"verified": True, "split": {"batch": 1, "m": 1, "n": 1, "k": 1}, "bytes_received": 0, "seconds": 1}
    run |= {"backend": "cuda", "transport": "nccl"}
    results = {"strong-2": run | {"tflops": 100}, "strong-16": run | {"tflops": 600}, "weak-2": {"verified": False}}
    for name, facts in results.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(facts))
    (tmp_path / "strong-1.json").touch()
    done = python(ROOT / "slurm" / "scaling.py", tmp_path, status=1)
    assert re.findall(r"(\d+)  .*?(failed|\d+%)", done.stdout) == [
        ("1", "failed"),
        ("2", "100%"),
        ("16", "75%"),
        ("2", "failed"),
    ]
    assert "2 run(s) failed" in done.stderr and (tmp_path / "scaling.png").stat().st_size


@pytest.mark.gpu
def test_the_driver_lists_gpus_as_nvidia_smi_does():
    query = "nvidia-smi", "--query-gpu=uuid,pci.bus_id,name", "--format=csv,noheader"
    rows = [line.split(", ") for line in subprocess.check_output(query, text=True).splitlines()]
    listed = {(uuid[4:].replace("-", ""), bus[-12:].lower(), name) for uuid, bus, name in rows}
    assert gpus.visible() and {gpu[:3] for gpu in gpus.visible()} <= listed and gpus.driver_version() >= 12


@pytest.mark.gpu
def test_bound_ranks_multiply_on_their_gpus():
    command = LAUNCH / "local.sh", sys.executable, "-m", "distgemm", "info", "--json"
    report = json.loads(launch(*command, environment={"PYTHON": sys.executable}).stdout)
    assert report["backend"] == "cuda"
    assert [place["visible_gpus"] for place in report["placement"]] == [[gpu.uuid] for gpu in gpus.visible()]
    assert "(GPU-" in distgemm("info").stdout
