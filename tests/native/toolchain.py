"""Compilers and libraries that the native tests need, and programs built with them."""

import os
import re
import shlex
import shutil
import sys
from functools import cache
from pathlib import Path

import pytest
from support.jobs import ROOT, launch

PROGRAMS = Path(__file__).with_name("programs")
WARNINGS = ("-Wall", "-Wextra", "-Werror")
ON_CPU = {"DISTGEMM_BACKEND": "cpu", "DISTGEMM_TRANSPORT": "mpi"}
# The wheel has no Fortran bindings, and no system library is built for it.
HAS_MPICH_WHEEL = Path(sys.prefix, "bin", "mpichversion").exists()


def missing(reason):
    """.ci/native has installed everything for the system's MPI, so there nothing may be missing."""
    if os.environ.get("CI") == "true" and not HAS_MPICH_WHEEL:
        pytest.fail(f"in CI this may not be skipped: {reason}")
    pytest.skip(reason)


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            missing(f"needs {program}")


def need_system_mpi(what):
    if HAS_MPICH_WHEEL:
        missing(f"{what} needs the system's MPI, not the MPICH wheel")


@cache
def scalapack():
    """Debian's, which is named after its MPI."""
    need_system_mpi("ScaLAPACK")
    is_open_mpi = "open-mpi" in launch("mpirun", "--version").stdout.lower()
    found = sorted(Path("/usr/lib").glob("*/libscalapack-openmpi.so.*")) if is_open_mpi else []
    return found[0] if found else missing("needs Open MPI and Debian's libscalapack-openmpi-dev")


class Installation:
    """What build-c has made, and a folder for programs."""

    def __init__(self, prefix, folder):
        self.prefix, self.folder, self.lib = prefix, folder, prefix / "lib"
        self._built = {}

    def compile(self, source, *flags, compiler="mpicc", libraries=("distgemm",)):
        need(compiler)
        source, key = PROGRAMS / source, (source, flags, compiler, libraries)
        if key not in self._built:
            program = self.folder / f"{source.stem}-{len(self._built)}"
            paths = f"-I{self.prefix / 'include'}", f"-L{self.lib}", f"-Wl,-rpath,{self.lib}"
            links = [f"-l{name}" for name in libraries]
            launch(compiler, *WARNINGS, source, "-o", program, *paths, *links, *flags, cwd=self.folder)
            self._built[key] = program
        return self._built[key]

    def run_on_ranks(self, tests, ranks, *wrapper, **variables):
        """Runs a file of tests that load the libraries into Python, and returns how many passed."""
        command = (
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--color=no",
            "--tb=short",
            "--only-mpi",
            PROGRAMS.parent / tests,
        )
        done = launch(*wrapper, *command, ranks=ranks, environment=variables | {"LIBRARIES": str(self.lib)}, cwd=ROOT)
        return int(re.search(r"(\d+) passed", done.stdout)[1])

    def pkg_config(self, package):
        need("pkg-config")
        environment = {"PKG_CONFIG_PATH": str(self.lib / "pkgconfig")}
        return shlex.split(launch("pkg-config", "--cflags", "--libs", package, environment=environment).stdout)
