"""`run --einsum`: a contraction of two files."""

import signal

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.contractions import random_einsum, random_values
from support.file_jobs import integers, run

from distgemm.outofcore import job as engine
from distgemm.outofcore.files.arrays import Contiguous

A, B = integers(21, 5, 19, 3), integers(3, 17, 5, 13)
SUBSCRIPTS = "aebf,fdec->cabd"
JOB = f"--einsum '{SUBSCRIPTS}' A.npy B.npy -o D.npy --memory-limit 512KiB"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(engine, "_SAVE_SECONDS", (0, 0))
    np.save("A", A)
    np.save("B", np.asfortranarray(B))


@pytest.mark.parametrize("seed", range(25))
def test_random_subscripts(seed):
    random = np.random.default_rng(seed)
    subscripts, shapes = random_einsum(random, 2)
    dtype = str(random.choice(["float64", "float32", "complex128"]))
    a, b = (random_values(random, shape, dtype).copy(order=random.choice(["C", "F"])) for shape in shapes)
    due = np.atleast_1d(np.einsum(subscripts, a, b))
    c, has_c = random_values(random, due.shape, dtype), seed % 3 == 0
    for name, array in zip("ABC", (a, b, c)):
        np.save(name, array)
    flags = f"--alpha 2 --verify --out-order {random.choice(['row', 'col'])}" + " --c C.npy --beta -1" * has_c
    assert run(f"--einsum='{subscripts}' A.npy B.npy -o D.npy {flags}" + " --reproducible" * (seed % 4 == 0))[
        "verified"
    ]
    assert_array_equal(np.load("D.npy"), 2 * due - has_c * c, strict=True)


def test_a_job_beyond_its_memory_stops_and_resumes_only_with_its_subscripts(at_call):
    at_call(Contiguous, "write", 2, lambda: signal.raise_signal(signal.SIGUSR1))
    assert "stopped by" in run(JOB, 75)
    other = JOB.replace("cabd", "cbad")
    assert f"--einsum was {SUBSCRIPTS}, but is now aebf,fdec->cbad" in run(f"{other} --resume", 2)
    report = run(f"{JOB.replace('->', ' -> ')} --resume --verify")
    assert 0 < report["resumed"] < 1 and report["parts"] > 1 and report["verified"]
    assert_array_equal(np.load("D.npy"), np.einsum(SUBSCRIPTS, A, B))


def test_verification_notices_one_wrong_element(monkeypatch):
    write = Contiguous.write

    def spoiling(self, descriptor, starts, values):
        values[(-1,) * values.ndim] += not any(starts)
        write(self, descriptor, starts, values)

    monkeypatch.setattr(Contiguous, "write", spoiling)
    assert "verification failed" in run(f"{JOB} --verify", 1)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--trans-a T", "--trans-a does not go with --einsum"),
        ("--conjugate-transpose-b", "--trans-b does not go with --einsum"),
        ("--bias A.npy", "--bias does not go with"),
        ("--a-scale 2", "use --alpha"),
        ("--split k", "--split does not go with"),
        ("--out-layout root", "--out-layout does not go with"),
        ("--epilog bias", "no bias"),
        ("--beta 2", "beta is not 0"),
        ("--c A.npy", "but the result is"),
        ("--einsum abcd", "names 1 operand"),
        ("--einsum ab,bc", "operand 0 has 4 axes"),
        ("--einsum abcd,abcd", "must be equal or 1"),
        ("--einsum ab1d,abcd", "is not letters"),
    ],
)
def test_what_does_not_fit_is_refused(flags, words):
    assert words in run(f"{JOB} {flags}", 2)
