"""The examples, and other programs that embed the library."""

from pathlib import Path

import pytest
from support.jobs import ROOT, launch, python
from toolchain import HAS_MPICH_WHEEL, ON_CPU, PROGRAMS, need, need_system_mpi

C_EXAMPLE = ROOT / "examples" / "c" / "sharded_product.c"
FORTRAN_EXAMPLE = ROOT / "examples" / "fortran" / "overlap_matrix.f90"


def test_the_c_example_on_a_sub_communicator(built):
    program = built.compile(C_EXAMPLE, *built.pkg_config("distgemm"), libraries=())
    assert "is right on 2 ranks: host pointers" in launch(program, ranks=3).stdout


@pytest.mark.gpu
def test_the_c_example_on_device_pointers_over_nccl(built):
    from cuda.pathfinder import load_nvidia_dynamic_lib

    runtime = Path(load_nvidia_dynamic_lib("cudart").abs_path)
    program = built.compile(C_EXAMPLE, "-DWITH_CUDA", f"-I{PROGRAMS / 'cuda'}", runtime, f"-Wl,-rpath,{runtime.parent}")
    done = launch(program, ranks=3, environment={"DISTGEMM_TRANSPORT": "nccl"})
    assert "is right on 2 ranks: device pointers, cuda back end, nccl transport" in done.stdout


def test_the_c_example_compiles_for_cuda(built):
    assert built.compile(C_EXAMPLE, "-c", "-DWITH_CUDA", f"-I{PROGRAMS / 'cuda'}", libraries=()).exists()


def test_the_fortran_example_on_two_sub_communicators(built):
    need_system_mpi("mpi_f08")
    need("gfortran")
    program = built.compile(FORTRAN_EXAMPLE, *built.pkg_config("distgemm-fortran"), compiler="mpifort", libraries=())
    lines = launch(program, ranks=4).stdout.splitlines()
    assert sorted(lines) == [f"S is right in pool {pool}, on 2 ranks" for pool in (0, 1)]


@pytest.mark.parametrize("example", [C_EXAMPLE, FORTRAN_EXAMPLE], ids=["c", "fortran"])
def test_the_examples_with_cmake(built, tmp_path, example):
    need_system_mpi("CMake's FindMPI")
    need("cmake", "make", "gfortran")
    launch("cmake", "-S", example.parent, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={built.prefix}")
    launch("cmake", "--build", tmp_path)
    assert "is right" in launch(tmp_path / example.stem, ranks=1).stdout


def test_every_fortran_procedure_from_the_modules_source(built):
    module = built.prefix / "include" / "distgemm.f90"
    flags = PROGRAMS / "calls.f90", "-std=f2018", "-fcheck=all", "-ffpe-trap=invalid,zero,overflow"
    done = launch(built.compile(module, *flags, compiler="gfortran"), environment=ON_CPU)
    assert done.stdout == "k is unset, and has no default\n"


def test_grouped_products_from_fortran(built):
    program = built.compile(built.prefix / "include" / "distgemm.f90", PROGRAMS / "grouped.f90", compiler="gfortran")
    assert launch(program).stdout == "27 21 30 45 66\n"


def test_the_host_keeps_its_signals_traps_locale_and_mpi(built):
    program = built.compile("host.c", "-pthread", "-lm")
    done = launch(program, ranks=2, environment={"LC_ALL": "C.UTF-8"} | ON_CPU)
    assert (done.stdout.count("done"), done.stderr) == (2, "")


def test_a_host_that_loads_the_library_and_mpi_with_a_plugin(built):
    plugin = built.compile(C_EXAMPLE, "-shared", "-fPIC")
    host = built.compile("plugin_host.c", "-ldl", compiler="cc", libraries=())
    assert "is right on 1 ranks" in launch(host, plugin, ranks=1).stdout


def test_a_host_whose_python_lacks_distgemm(built):
    plugin = built.compile("smallest.c", "-shared", "-fPIC", compiler="cc")
    run = "import ctypes, importlib.util as u, sys; assert not u.find_spec('numpy'); ctypes.PyDLL(sys.argv[1]).main()"
    assert python("-I", "-S", "-c", run, plugin, environment=ON_CPU).stdout == "19 22 43 50\n"


def test_the_cpu_back_end_refuses_device_pointers(built, tmp_path):
    (tmp_path / "libcuda.so.1").symlink_to(built.compile("driver.c", "-shared", "-fPIC", compiler="cc", libraries=()))
    environment = ON_CPU | {"LD_LIBRARY_PATH": str(tmp_path)}
    assert (
        "a is on a GPU" in launch(built.compile("smallest.c", compiler="cc"), status=1, environment=environment).stdout
    )


@pytest.mark.skipif(HAS_MPICH_WHEEL, reason="it waits for seconds, so it is left to .ci/native")
def test_an_absent_rank_gives_a_status(built):
    launch(built.compile("absent_rank.c"), ranks=2, status=42, environment=ON_CPU)


@pytest.mark.parametrize(("size", "arguments"), [(112, []), (120, ["distributed"])])
def test_qudas_own_test_parameters(built, size, arguments):
    program = built.compile("quda.c", f"-DSIZE={size}", "-O1", libraries=("distgemm_quda", "distgemm"))
    assert launch(program, *arguments, ranks=2).stdout.count("done") == 2


def test_an_error_in_blas_gemm_quda_ends_the_job(built):
    program = built.compile("quda.c", "-DSIZE=112", "-O1", libraries=("distgemm_quda", "distgemm"))
    done = launch(program, ranks=2, status=1, environment={"FORGET_THE_SIZE": "1"})
    assert "done" not in done.stdout and "blasGEMMQuda: param.struct_size is unset" in done.stderr


def test_calls_from_a_host_that_runs_python(built):
    assert built.run_on_ranks("c_calls_on_ranks.py", 3) > 30
