"""The programs and commands of docs/c-and-fortran.md, as a reader would type them."""

import os
import re
import sys
from pathlib import Path

from support.jobs import ROOT, launch
from toolchain import PROGRAMS, need, scalapack


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / "c-and-fortran.md").read_text(), re.DOTALL)


def test_the_manuals_commands(built, tmp_path):
    need("mpicc", "mpifort", "gfortran", "pkg-config")
    ((c,), (fortran,)) = blocks("c"), blocks("fortran")
    for name, text in {
        "product.c": c,
        "product.f90": fortran,
        "solver.f90": (PROGRAMS / "solver.f90").read_text(),
    }.items():
        (tmp_path / name).write_text(text)
    launch("mpifort", "solver.f90", scalapack(), "-o", "unchanged-solver", cwd=tmp_path)
    script = "".join(block for block in blocks("sh") if "pip install" not in block)
    environment = {"HOME": str(tmp_path), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = launch("bash", "-e", "-c", script, cwd=tmp_path, environment=environment | {"DISTGEMM_SCALAPACK_LOG": "1"})
    assert done.stdout.count("19 22 43 50\n") == 4 and done.stdout.count("solved") == 2
    assert done.stderr.count("distgemm: PDGEMM") == 8
