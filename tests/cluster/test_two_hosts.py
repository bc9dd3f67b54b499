"""Jobs across two hosts that a cable joins, started by launch/hosts.sh."""

import json
import shlex
import sys

import numpy as np
import pytest
from hosts import HERE, WHERE, Host, assert_bound, need, need_namespaces, places
from support.jobs import ROOT

ADDRESSES = {"east": "192.0.2.1", "west": "192.0.2.2"}
DISTGEMM = sys.executable, "-m", "distgemm"
# As after a login, the command starts in another folder with a bare environment.
_SSH = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
[ "$1" = west ] || {{ echo "ssh: no such host: $1" >&2; exit 255; }}
shift
exec {enter} env -i PATH=/usr/bin:/bin HOME=/ sh -c "$*"
"""


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    need_namespaces()
    need("mpirun")
    folder = tmp_path_factory.mktemp("hosts")
    with Host("east", folder, ADDRESSES) as east, Host("west", folder, ADDRESSES, inside=east) as west:
        east.run("ip", "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", west.pid)
        for host, address in zip((east, west), ADDRESSES.values()):
            host.run("sh", "-ec", f"ip address add {address}/30 dev cable; ip link set cable up")
            assert [line.split()[0] for line in host.run("ip", "route").stdout.splitlines()] == ["192.0.2.0/30"]
        ssh = folder / "ssh"
        ssh.write_text(_SSH.format(enter=shlex.join(west.last_step)))
        ssh.chmod(0o755)
        east.environment |= dict.fromkeys(("HYDRA_LAUNCHER_EXEC", "OMPI_MCA_plm_rsh_agent"), str(ssh))
        yield east, west


@pytest.fixture
def launch(hosts, tmp_path):
    def launch(hostfile, *command, **keywords):
        (tmp_path / "hosts.txt").write_text(hostfile)
        return hosts[0].run(ROOT / "launch" / "hosts.sh", "hosts.txt", *command, cwd=tmp_path, **keywords)

    return launch


def test_a_file_product_crosses_the_cable(hosts, launch, operands, tmp_path):
    def carried():
        return sum(int(host.run("cat", "/sys/class/net/cable/statistics/tx_bytes").stdout) for host in hosts)

    right, before = operands(401, 307, 211), carried()
    arguments = "run", "A.npy", "B.npy", "-o", "D.npy", "--split", "k", "--verify", "--json"
    report = json.loads(launch("east:2\nwest slots=1\n", *DISTGEMM, *arguments).stdout)
    assert report["ranks"] == 3 and np.array_equal(np.load(tmp_path / "D.npy"), right)
    # For each element of the result, a sum must cross in one direction or the other.
    assert carried() - before > right.nbytes


@pytest.mark.slow_cluster
def test_every_split_and_layout_on_uneven_hosts(launch):
    done = launch("east\nwest\nwest\neast:1\neast:1", sys.executable, HERE / "across_nodes.py")
    assert done.stdout.split() == ["east", "east", "east", "west", "west"]


@pytest.mark.slow_cluster
@pytest.mark.any_mpi
def test_info_measures_both_links(launch, tmp_path):
    report = json.loads(launch("east:2\nwest:1", *DISTGEMM, "info", "--json", "--save", "machine.json").stdout)
    assert [place["node"] for place in report["placement"]] == ["east", "east", "west"]
    assert report["unmeasured"] == [] and report["machine"]["ranks_per_node"] == 2
    assert json.loads((tmp_path / "machine.json").read_text())["network_bandwidth"] > 0


@pytest.mark.slow_cluster
def test_each_host_counts_and_binds_its_own_gpus(hosts, launch):
    east, west = hosts
    environment = east.pretend_gpus() | west.pretend_gpus() | {"CUDA_VISIBLE_DEVICES": "3"}
    ranks = places(launch("east:2\nwest  # as many as it has\n", *WHERE, environment=environment).stdout)
    assert_bound(ranks, ["east/0", "east/1", "west/0", "west/1", "west/2", "west/3"])


@pytest.mark.slow_cluster
def test_the_environment_reaches_the_other_host(launch):
    variables = {"FORWARD": "FIRST SECOND", "SECOND": "two words", "NCCL_DEBUG": "WARN"}
    done = launch(
        "west:1", "sh", "-c", 'echo "$(hostname)|$SECOND|$NCCL_DEBUG"; exit 7', environment=variables, status=7
    )
    assert done.stdout.splitlines()[0] == "west|two words|WARN"
