"""ScaLAPACK's LU on 2 CPU ranks with the drop-in preloaded, beside the same program without it.

Each timing is the one factorisation of a new process, so it includes whatever the drop-in starts.
"""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import distgemm as dg
from benchmarks.cpu import ScaLapack
from benchmarks.harness import Row, Unavailable, race
from distgemm.capi.build import build

N, BLOCK, RANKS, ROUNDS = 2000, 64, 2, 11
OWNERS = np.arange(N) // BLOCK % RANKS  # of each column


def _compile(folder):
    scalapack = ScaLapack().library._name
    try:
        compiler = build(folder, fortran_compiler="none").c_compiler
    except dg.UnsupportedError as error:
        raise Unavailable(error) from None
    source = Path(__file__).with_suffix(".c")
    subprocess.run([*compiler, "-O2", source, "-o", "lu", f"-l:{scalapack}"], check=True, cwd=folder)


def _run(folder, *variables):
    """The program's output. It sees one thread for each rank, no GPU, and none of distgemm's variables."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("DISTGEMM_")}
    environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = ["mpirun", "-n", str(RANKS), "env", *variables, "./lu", str(N), str(BLOCK)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=environment)
    assert done.returncode == 0, done.stderr
    return done


def _verify(folder, a):
    """Checks that L·U is A with its rows interchanged. It deletes the factors, so that each run must write its own."""
    factors, rows = np.empty_like(a), np.arange(N)
    for rank in range(RANKS):
        factors[:, rank == OWNERS] = np.fromfile(folder / f"lu{rank}").reshape(-1, N).T
        (folder / f"lu{rank}").unlink()
    for row, pivot in enumerate(np.fromfile(folder / "pivots0", np.intc) - 1):
        rows[[row, pivot]] = rows[[pivot, row]]
    lower, upper = np.tril(factors, -1) + np.eye(N), np.triu(factors)
    assert np.linalg.norm(lower @ upper - a[rows]) <= 1e-12 * np.linalg.norm(a)


def lu_cpu():
    a = np.random.default_rng(0).standard_normal((N, N))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _compile(folder)
        for rank in range(RANKS):
            a[:, rank == OWNERS].T.tofile(folder / f"a{rank}")

        def seconds(variables):
            output = _run(folder, *variables).stdout
            _verify(folder, a)
            return float(output)

        preload = f"LD_PRELOAD={folder}/lib/libdistgemm_scalapack.so"
        assert "distgemm: PDGEMM" in _run(folder, preload, "DISTGEMM_SCALAPACK_LOG=1").stderr
        times = race({"distgemm": [preload], "peer": []}, seconds, ROUNDS)
    problem = f"`pdgetrf` of order {N}, grid 1 × {RANKS}, blocks of {BLOCK}, with the drop-in preloaded"
    yield Row("lu-cpu", problem, times["distgemm"], "ScaLAPACK alone", times["peer"], 0.9, 2 / 3 * N**3)


ROWS = {"lu-cpu": lu_cpu}
