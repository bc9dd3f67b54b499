"""Test hosts: namespaces with their own name, network, mounts and processes, which reach only each other."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.jobs import ROOT

_NAMESPACES = ["--net", "--uts", "--mount", "--ipc", "--pid"]
_PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"


def need(*programs):
    if missing := [name for name in programs if not shutil.which(name, path=_PATH)]:
        pytest.skip(f"needs {', '.join(missing)}")


def need_namespaces():
    need("unshare", "nsenter", "ip")
    trial = subprocess.run(["unshare", *_NAMESPACES, "--fork", "--mount-proc", "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"needs the right to make namespaces ({trial.stderr.strip()})")


def wait_until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.1)
    return found


class Host:
    """Its first process waits on a pipe, so all that runs on the host ends with `close`, or with the tests."""

    def __init__(self, name, folder, addresses):
        self.folder = folder
        self.environment = {
            "PATH": _PATH,
            "PYTHONPATH": str(ROOT),
            "HOME": str(folder),
            "DISTGEMM_BACKEND": "cpu",
            "DISTGEMM_TIMEOUT": "90",
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        }
        names = folder / f"{name}.names"
        names.write_text("127.0.0.1 localhost\n" + "".join(f"{at} {host}\n" for host, at in addresses.items()))
        start = """set -e; hostname "$1"; ip link set lo up; mount --bind "$2" /etc/hosts; mount -t tmpfs none /dev/shm
            mount -t sysfs none /sys; echo ready; read -r"""
        self._keeper = subprocess.Popen(
            ["unshare", *_NAMESPACES, "--fork", "--mount-proc", "bash", "-c", start, "host", name, names],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=self.environment,
        )
        assert self._keeper.stdout.readline() == "ready\n"
        self.pid = self._keeper.pid
        spaces = {"net": "net", "uts": "uts", "mount": "mnt", "ipc": "ipc", "pid": "pid_for_children"}
        self.entry = ["nsenter", *(f"--{flag}=/proc/{self.pid}/ns/{file}" for flag, file in spaces.items())]

    def run(self, *command, status=0, environment=None, cwd=None):
        """A status of None accepts any."""
        arguments = [*self.entry, "env", f"--chdir={cwd or self.folder}", *map(str, command)]
        done = subprocess.run(
            arguments,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
            env=self.environment | (environment or {}),
        )
        assert status in (None, done.returncode), f"{command} gave {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def close(self):
        self._keeper.communicate(timeout=60)
