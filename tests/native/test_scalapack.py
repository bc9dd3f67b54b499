"""libdistgemm_scalapack.so under netlib's testers, under ScaLAPACK's own solver, and on random submatrices."""

import re

import numpy as np
import pytest
from support.jobs import launch
from toolchain import missing, scalapack

LOG = {"DISTGEMM_SCALAPACK_LOG": "1", "OMPI_MCA_mpi_yield_when_idle": "1"}
FORWARD_BELOW = "DISTGEMM_SCALAPACK_FORWARD_BELOW"


@pytest.fixture
def tripwire(built):
    scalapack()
    return built.compile("tripwire.c", "-shared", "-fPIC", compiler="cc", libraries=())


def preload(*libraries):
    return "env", f"LD_PRELOAD={':'.join(map(str, libraries))}"


def stock_input(letter):
    """The tester, and its input with all 8 problems, half of which transpose A, and with P?GEMM alone."""
    tester = scalapack().parent / "scalapack" / "openmpi-tests" / "PBLAS" / f"{letter}pb3tst"
    if not tester.exists():
        missing("needs Debian's scalapack-mpi-test")
    text = tester.with_name(f"P{letter.upper()}BLAS3TST.dat").read_text()
    text = re.sub(r"(?m)^4(\s+number of tests problems)", r"8\1", text)
    return tester, re.sub(r"(?m)^(P[SDCZ](?!GEMM)\w+\s+)T", r"\1F", text)


def varied(text):
    """The stock input gives all operands equal blocks at process 0, and conjugates nothing."""
    random = np.random.default_rng(0)
    rows = {"TRANSA": [f"'{op}'" for op in "NNTTCCCT"], "TRANSB": [f"'{op}'" for op in "CTCNNTCT"]}
    for x in "ABC":
        rows |= {f"{name}_{x}": random.integers(1, 9, 8) for name in ("IMB", "INB", "MB", "NB")}
        rows |= {f"{name}_{x}": random.integers(-1, 2, 8) for name in ("RSRC", "CSRC")}
        rows |= {f"{name}_{x}": [45] * 8 for name in "MN"} | {name + x: random.integers(1, 15, 8) for name in "IJ"}
    for name, values in (rows | {"P": [2], "Q": [2]}).items():
        text, count = re.subn(rf"(?m)^.*(values of {name})\s*$", " ".join(map(str, values)) + r"\t\1", text)
        assert count == 1, name
    return re.sub(r"(?m)^4(\s+number of process grids)", r"1\1", text)


@pytest.mark.parametrize("is_varied", [False, True], ids=["stock", "varied"])
@pytest.mark.parametrize("letter", "sdcz")
def test_netlibs_tester(built, tripwire, tmp_path, letter, is_varied):
    (tester, text), routine = stock_input(letter), f"P{letter.upper()}GEMM"
    (tmp_path / f"P{letter.upper()}BLAS3TST.dat").write_text(varied(text) if is_varied else text)
    libraries = preload(built.lib / "libdistgemm_scalapack.so", tripwire)
    done, cases = launch(*libraries, tester, ranks=4, environment=LOG, cwd=tmp_path), 8 if is_varied else 32
    # The tester exits with 0 whatever it finds. Its summary counts all tests, then the passed, failed and skipped.
    assert re.search(rf"{routine}\s+{cases}\s+{cases}\s+0\s+0\s", done.stdout), done.stdout
    assert "Error-exit tests completed" in done.stdout and not re.search(
        r"\*\*\*.*(ERROR|FAIL)|\*\*\*\s*$", done.stdout
    )
    calls = re.findall(rf"distgemm: {routine} (\w\w), .* by the \w+ back end", done.stderr)
    assert len(calls) == cases and len(set(calls)) == (8 if is_varied else 4)


def test_the_tripwire_catches_scalapack(tripwire, tmp_path):
    tester, text = stock_input("d")
    (tmp_path / "PDBLAS3TST.dat").write_text(text)
    assert "ScaLAPACK has multiplied" in launch(*preload(tripwire), tester, ranks=4, status=77, cwd=tmp_path).stderr


def test_random_submatrices_on_several_grids(built, tripwire):
    libraries = preload(built.lib / "libdistgemm_scalapack.so", tripwire)
    assert built.run_on_ranks("pgemm_on_ranks.py", 4, *libraries, SCALAPACK=str(scalapack())) == 3


@pytest.fixture
def solver(built):
    return built.compile(
        "solver.f90", *built.pkg_config("distgemm-scalapack"), scalapack(), compiler="mpifort", libraries=()
    )


def test_relinking_serves_scalapacks_own_calls(solver, tripwire):
    done = launch(*preload(tripwire), solver, ranks=2, environment=LOG)
    assert done.stdout == "solved\n" and done.stderr.count("PDGEMM NN") == done.stderr.count("back end") == 4


def test_forwarding_tiny_products(solver, tripwire):
    done = launch(solver, ranks=2, environment=LOG | {FORWARD_BELOW: "8.45e2"})
    calls = re.findall(r"(\d+) x \d+ x 5 .* by (\w+)", done.stderr)
    assert done.stdout == "solved\n" and calls == [("18", "the"), ("13", "the"), ("8", "ScaLAPACK"), ("3", "ScaLAPACK")]
    launch(*preload(tripwire), solver, ranks=2, status=77, environment={FORWARD_BELOW: "845"})


def test_bad_settings_end_the_job(solver):
    assert f"{FORWARD_BELOW} is 'few'" in launch(solver, ranks=2, status=1, environment={FORWARD_BELOW: "few"}).stderr
    done = launch("env", f"{FORWARD_BELOW}=1e9", solver, ":", "-n", 1, solver, ranks=1, status=1)
    assert f"disagree on {FORWARD_BELOW}" in done.stderr


def test_a_bad_argument_is_reported_as_scalapack_does(built, solver):
    plain = built.compile("solver.f90", scalapack(), compiler="mpifort", libraries=())
    ours, theirs = (launch(program, "bad", ranks=1, status=256 - 12).stderr for program in (solver, plain))
    reports = [re.findall(r"PBLAS ERROR.*\n.*", each) for each in (ours, theirs)]
    assert reports[0] == reports[1] and "Parameter number 12" in reports[0][-1]


def test_preloading_into_a_program_without_scalapack(built):
    assert launch(*preload(built.lib / "libdistgemm_scalapack.so"), "echo", "unharmed").stdout == "unharmed\n"
