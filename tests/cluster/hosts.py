"""Test hosts: namespaces with their own name, network, mounts and processes, which reach only each other."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.jobs import ROOT

from distgemm.cluster.topology import cores_of

HERE = Path(__file__).parent
WHERE = sys.executable, HERE / "where.py"
CORES = cores_of(frozenset(os.sched_getaffinity(0)))
# The CPU near each make-believe GPU, in the order that a launcher which ignores GPUs gets wrong.
NEAR = [min(CORES[-1]), min(CORES[0])] * 2

_NAMESPACES = ["--net", "--uts", "--mount", "--ipc", "--pid"]
_PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"
_START = """
set -e
hostname "$1"
ip link set lo up
mount --bind "$2" /etc/hosts
mount -t sysfs none /sys
mount -t tmpfs none /dev/shm
echo ready
read -r
"""
_CARDS = """
mount -t tmpfs none /sys/bus/pci/devices
for gpu in 0 1 2 3; do
    mkdir /sys/bus/pci/devices/0000:a$gpu:00.0 && cd /sys/bus/pci/devices/0000:a$gpu:00.0
    echo 0x10de >vendor && echo 0x030200 >class && echo "$1" >local_cpulist && shift
done
"""


def need(*programs):
    if missing := [name for name in programs if not shutil.which(name, path=_PATH)]:
        pytest.skip(f"needs {', '.join(missing)}")


def need_namespaces():
    need("unshare", "nsenter", "ip")
    trial = subprocess.run(["unshare", *_NAMESPACES, "--fork", "--mount-proc", "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"needs the right to make namespaces ({trial.stderr.strip()})")


def wait_until(condition, what, seconds=120, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(pause)
    return found


class Host:
    """Its first process waits on a pipe, so all that runs on the host ends with its `with` block or the tests.

    A host that is made `inside` another has namespaces of its own too, and the outer one can enter them.
    """

    def __init__(self, name, folder, addresses, inside=None):
        self.folder, outer = folder, inside.entry if inside else []
        self.environment = {
            "PATH": _PATH,
            "PYTHONPATH": str(ROOT),
            "HOME": str(folder),
            "DISTGEMM_BACKEND": "cpu",
            "DISTGEMM_TIMEOUT": "90",
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "OMPI_MCA_btl": "self,vader,tcp",
            "OMPI_MCA_mpi_yield_when_idle": "1",  # all hosts share the same few cores
            "OPENBLAS_NUM_THREADS": "1",
        }
        names = folder / f"{name}.names"
        names.write_text("127.0.0.1 localhost\n" + "".join(f"{at} {host}\n" for host, at in addresses.items()))
        keeper = ["unshare", *_NAMESPACES, "--fork", "--mount-proc", "bash", "-c", _START, "host", name, names]
        self._keeper = subprocess.Popen(
            [*outer, "sh", "-c", 'echo $$; exec "$@"', "sh", *keeper],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=self.environment,
        )
        self.pid = int(self._keeper.stdout.readline())
        assert self._keeper.stdout.readline() == "ready\n"
        spaces = {"net": "net", "uts": "uts", "mount": "mnt", "ipc": "ipc", "pid": "pid_for_children"}
        self.last_step = ["nsenter", *(f"--{flag}=/proc/{self.pid}/ns/{file}" for flag, file in spaces.items())]
        self.entry = [*outer, *self.last_step]

    def run(self, *command, status=0, environment=None, cwd=None):
        """A status of None accepts any."""
        arguments = [*self.entry, "env", f"--chdir={cwd or self.folder}", "timeout", "--kill-after=5", "200", *command]
        done = subprocess.run(
            list(map(str, arguments)),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env=self.environment | (environment or {}),
        )
        assert status in (None, done.returncode), f"{command} gave {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def pretend_gpus(self):
        """Four GPUs that can be listed and nothing more. Returns the environment in which ranks see them."""
        need("cc")
        if len(CORES) < 2:
            pytest.skip("needs two cores")
        self.run("cc", "-shared", "-fPIC", "-o", "libcuda.so.1", HERE / "listing_driver.c")
        self.run("sh", "-ec", _CARDS, "sh", *NEAR)
        return {"LD_LIBRARY_PATH": str(self.folder), "DISTGEMM_BACKEND": ""}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._keeper.communicate(timeout=60)


def places(output):
    """What where.py printed."""
    return json.loads(next(line for line in output.splitlines() if line.startswith("[{")))


def assert_bound(ranks, gpus):
    """Two ranks of a node, on GPUs that lie near different cores."""
    assert [rank["gpu"] for rank in ranks] == gpus and [rank["visible"] for rank in ranks] == [1] * len(gpus)
    for rank in ranks:
        assert set(rank["cpus"]) & set(NEAR) == {NEAR[int(rank["gpu"][-1])]}, ranks
        assert rank["memory"] == "prefer", ranks
