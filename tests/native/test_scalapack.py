"""libdistgemm_scalapack.so under netlib's testers, under ScaLAPACK's own solver, and on random submatrices."""

import re

import numpy as np
import pytest
from support.jobs import ROOT, has_gpu, launch
from toolchain import PROGRAMS, missing, scalapack

from distgemm.capi import sources
from distgemm.capi.build import python_files

LOG = {"DISTGEMM_SCALAPACK_LOG": "1", "OMPI_MCA_mpi_yield_when_idle": "1"}
FORWARD_BELOW = "DISTGEMM_SCALAPACK_FORWARD_BELOW"
BY_DISTGEMM = LOG | {FORWARD_BELOW: "0"}


@pytest.fixture
def tripwire(built):
    scalapack()
    return built.compile("tripwire.c", "-shared", "-fPIC", compiler="cc", libraries=())


def preload(*libraries):
    return "env", f"LD_PRELOAD={':'.join(map(str, libraries))}"


def stock_input(letter):
    """The tester, and its input with all 8 problems, half of which transpose A, and with our routines alone."""
    tester = scalapack().parent / "scalapack" / "openmpi-tests" / "PBLAS" / f"{letter}pb3tst"
    if not tester.exists():
        missing("needs Debian's scalapack-mpi-test")
    text = tester.with_name(f"P{letter.upper()}BLAS3TST.dat").read_text()
    text = re.sub(r"(?m)^4(\s+number of tests problems)", r"8\1", text)
    return tester, re.sub(r"(?m)^(P[SDCZ](?!GEMM|SYRK|HERK)\w+\s+)T", r"\1F", text)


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
    done = launch(*libraries, tester, ranks=4, environment=BY_DISTGEMM, cwd=tmp_path)
    cases = 8 if is_varied else 32
    # The tester exits with 0 whatever it finds. Its summary counts all tests, then the passed, failed and skipped.
    assert re.search(rf"{routine}\s+{cases}\s+{cases}\s+0\s+0\s", done.stdout), done.stdout
    for update in (f"P{letter.upper()}{name}" for name in ("SYRK", "HERK")[: 1 + (letter in "cz")]):
        # It skips the transposes that a complex routine does not have.
        passed = re.search(rf"{update}\s+{cases}\s+(\d+)\s+0\s", done.stdout)
        assert passed and int(passed[1]) >= cases // 2, done.stdout
        assert len(re.findall(rf"distgemm: {update} .* back end", done.stderr)) == int(passed[1])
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
    variables = {"SCALAPACK": str(scalapack()), FORWARD_BELOW: "0"}
    assert built.run_on_ranks("pgemm_on_ranks.py", 4, *libraries, **variables) == 4 + 3 * has_gpu()


def test_netlibs_tester_with_no_variable_set(built, tmp_path):
    tester, text = stock_input("z")
    (tmp_path / "PZBLAS3TST.dat").write_text(text)
    done = launch(*preload(built.lib / "libdistgemm_scalapack.so"), tester, ranks=4, environment=LOG, cwd=tmp_path)
    assert re.search(r"PZGEMM\s+32\s+32\s+0\s+0\s", done.stdout) and "back end" not in done.stderr
    assert re.search(r"PZHERK\s+32\s+16\s+0\s", done.stdout) and done.stderr.count("by ScaLAPACK: priced") == 80


@pytest.fixture
def solver(built):
    return built.compile(
        "solver.f90", *built.pkg_config("distgemm-scalapack"), scalapack(), compiler="mpifort", libraries=()
    )


def test_relinking_serves_scalapacks_own_calls(solver, tripwire):
    done = launch(*preload(tripwire), solver, ranks=2, environment=BY_DISTGEMM)
    assert done.stdout == "solved\n" and done.stderr.count("PDGEMM NN") == done.stderr.count("back end") == 4


def test_forwarding_tiny_products(solver, tripwire):
    done = launch(solver, ranks=2, environment=LOG | {FORWARD_BELOW: "8.45e2"})
    calls = re.findall(r"(\d+) x \d+ x 5 .* by (\w+)", done.stderr)
    assert done.stdout == "solved\n" and calls == [("18", "the"), ("13", "the"), ("8", "ScaLAPACK"), ("3", "ScaLAPACK")]
    launch(*preload(tripwire), solver, ranks=2, status=77, environment={FORWARD_BELOW: "845"})


def test_small_products_start_neither_python_nor_cuda(solver, driver):
    done = launch(solver, ranks=2, environment=LOG | driver | {"GPU": "first", "LD_DEBUG": "files"})
    assert done.stdout == "solved\n" and done.stderr.count("by ScaLAPACK: priced at") == 4
    assert "libcuda.so.1" in done.stderr and "numpy" not in done.stderr and "driver has started" not in done.stderr


def test_without_scalapacks_own_routine_distgemm_takes_everything(built, tripwire):
    flags = PROGRAMS / "static_scalapack.c", "-rdynamic", *built.pkg_config("distgemm-scalapack"), scalapack()
    solver = built.compile("solver.f90", *flags, compiler="mpifort", libraries=())
    done = launch(*preload(tripwire), solver, ranks=2, environment=LOG)
    assert done.stdout == "solved\n" and done.stderr.count("back end: no shared ScaLAPACK") == 4
    assert "needs a shared" in launch(solver, ranks=2, status=1, environment={FORWARD_BELOW: "9"}).stderr


@pytest.fixture
def driver(built, tmp_path):
    library = built.compile("inventory.c", "-shared", "-fPIC", compiler="cc", libraries=())
    (tmp_path / "libcuda.so.1").symlink_to(library)
    return {"LD_LIBRARY_PATH": str(tmp_path)}


LARGE, LU_UPDATE = (8192, 8192, 8192, 1), (30000, 30000, 64, 1)
NO_GPU, OWN_GPUS = ([], []), (["GPU=first"], ["GPU=second"])
FORWARDED, REFUSED = 77, 1  # the statuses with which routes.c ends in ScaLAPACK and in distgemm


@pytest.mark.parametrize(
    ("product", "variables", "status", "message"),
    [
        (LARGE, NO_GPU, FORWARDED, "by ScaLAPACK: priced"),
        ((30000, 30000, 30000, 1), NO_GPU, REFUSED, "by the cpu back end: priced"),
        ((30000, 30000, 30000, 1), (["GPU=first"], []), REFUSED, "by the cpu back end: priced"),
        ((30000, 30000, 30000, 0), NO_GPU, 70, "by ScaLAPACK: priced at 0 s"),
        (LARGE, OWN_GPUS, REFUSED, "cuDeviceGetPCIBusId"),  # the first question that only Python asks
        (LARGE, (["GPU=first"], []), FORWARDED, "by ScaLAPACK: priced"),
        (LARGE, ([], ["GPU=first"]), FORWARDED, "by ScaLAPACK: priced"),
        (LARGE, (["GPU=first"], ["GPU=second", "DISTGEMM_BACKEND=cpu"]), FORWARDED, "by ScaLAPACK: priced"),
        ((5000, 5000, 5000, 1), OWN_GPUS, REFUSED, "cuDeviceGetPCIBusId"),
        ((5000, 5000, 5000, 1), (["GPU=first"], ["GPU=first"]), FORWARDED, "by ScaLAPACK: priced"),
        (LU_UPDATE, OWN_GPUS, FORWARDED, "by ScaLAPACK: priced"),
        ((99, 99, 99, 1), ([], ["ON_GPU=1"]), REFUSED, "back end: an operand is on a GPU"),
    ],
)
def test_all_ranks_take_the_cheaper_route(built, tripwire, driver, product, variables, status, message):
    program = built.compile("routes.c", scalapack(), compiler="cc", libraries=())
    start = *preload(built.lib / "libdistgemm_scalapack.so", tripwire), "DISTGEMM_BACKEND=", "OMP_NUM_THREADS=1"
    first, second = ((*start, *own, program, *product) for own in variables)
    done = launch(*first, ":", "-n", 1, *second, ranks=1, status=status, environment=LOG | driver)
    assert message in done.stderr


@pytest.mark.parametrize(
    "setting", [(FORWARD_BELOW, "few"), (FORWARD_BELOW, "nan"), (FORWARD_BELOW, "-1"), ("DISTGEMM_SCALAPACK_LOG", "on")]
)
def test_one_ranks_bad_setting_ends_the_job(solver, setting):
    done = launch(solver, ":", "-n", 1, "env", "=".join(setting), solver, ranks=1, status=1)
    assert "{} is '{}'".format(*setting) in done.stderr


@pytest.mark.parametrize(("first", "second"), [("1e9", ""), ("", "0"), ("1e-20", "0")])
def test_ranks_that_disagree_on_the_threshold_end_the_job(solver, first, second):
    commands = [("env", f"{FORWARD_BELOW}={value}", solver) for value in (first, second)]
    assert f"disagree on {FORWARD_BELOW}" in launch(*commands[0], ":", "-n", 1, *commands[1], ranks=1, status=1).stderr


def test_libraries_that_the_first_release_built(built, tmp_path):
    release, (headers, libpython) = ROOT / "tests" / "release" / "0.1.0", python_files()
    check = f"source_hash() != '{sources.source_hash()}'", "fingerprint() != '3972e2808ca362b4'"
    assert check[0] in sources.environment_header()
    (tmp_path / "environment.h").write_text(sources.environment_header().replace(*check))
    includes = (f"-I{folder}" for folder in (tmp_path, headers, release / "include"))
    flags = "-shared", "-fPIC", "-D_GNU_SOURCE", *includes, libpython, f"-Wl,-rpath,{libpython.parent}", "-lm"
    launch("cc", *release.glob("src/*.c"), *flags, "-o", library := tmp_path / "old.so")
    solver = built.compile("solver.f90", scalapack(), compiler="mpifort", libraries=())
    done = launch(*preload(library), solver, ranks=2, environment=LOG | {FORWARD_BELOW: "845"})
    assert done.stdout == "solved\n" and re.findall(r"by (\w+)", done.stderr) == ["the"] * 2 + ["ScaLAPACK"] * 2


def test_a_bad_argument_is_reported_as_scalapack_does(built, solver):
    plain = built.compile("solver.f90", scalapack(), compiler="mpifort", libraries=())
    ours, theirs = (launch(program, "bad", ranks=1, status=256 - 12).stderr for program in (solver, plain))
    reports = [re.findall(r"PBLAS ERROR.*\n.*", each) for each in (ours, theirs)]
    assert reports[0] == reports[1] and "Parameter number 12" in reports[0][-1]


def test_preloading_into_a_program_without_scalapack(built):
    assert launch(*preload(built.lib / "libdistgemm_scalapack.so"), "echo", "unharmed").stdout == "unharmed\n"
