"""`build-c`, and that C, Fortran and Python mean the same by each struct and constant."""

import ctypes
import re
import shutil
import sys

import pytest
from support.jobs import ROOT, distgemm, facts, launch, python
from toolchain import ON_CPU, Installation, need

from distgemm import errors
from distgemm.capi import entry, sources, structs
from distgemm.problem.elements import NARROWEST_FIRST
from distgemm.problem.options import ComputeType, Epilog, GemmAlgo

STRUCTS = {"config": structs.Config, "layout": structs.Layout, "vector": structs.Vector, "desc": structs.Desc}
STRUCTS |= {"grouped_desc": structs.GroupedDesc}
FIELDS = [(name, field) for name, kind in STRUCTS.items() for field, _ in kind._fields_]
OFFSETS = [getattr(STRUCTS[name], field).offset for name, field in FIELDS]


def test_the_constants_mean_what_they_are_named():
    tables = {
        "BACKEND_": structs.BACKENDS,
        "TRANSPORT_": structs.TRANSPORTS,
        "CHECK_": structs.CHECKS,
        "OP_": structs.OPS,
        "ORDER_": structs.ORDERS,
        "FILL_": structs.FILLS,
        "AXIS_": structs.AXES,
        "OPERAND_": structs.OPERANDS,
        "COMPUTE_": structs.COMPUTE_TYPES,
        "EPILOG_": structs.EPILOGS,
        "STRIDE_": structs.STRIDE_UNITS,
        "ALGO_": structs.ALGOS,
    }
    read = [*tables.items(), ("", structs.TYPES), ("", structs.LAYOUTS), ("", structs.ALGOS)]
    meant = {f"DISTGEMM_{start}{name.upper()}": number for start, table in read for number, name in table.items()}
    failures = {"ARGUMENT": errors.ArgumentError, "UNSUPPORTED": errors.UnsupportedError, "OTHER": SystemExit}
    failures |= {"MEMORY": errors.MemoryLimitError, "COMMUNICATION": errors.CommunicationError}
    meant |= {f"DISTGEMM_ERROR_{name}": entry.failure(kind("why"))[0] for name, kind in failures.items()}
    meant |= {"DISTGEMM_SUCCESS": 0, "DISTGEMM_ERROR_ENVIRONMENT": 5, "DISTGEMM_NO_COMM": structs.NO_COMM}
    meant |= {"DISTGEMM_SPLIT_TUNE": structs.SPLIT_TUNE}
    declared = sources.constants() | sources.constants("distgemm_quda.h")
    assert len(declared) > 60 and declared == {name: meant.get(name) for name in declared}


def test_c_can_name_every_type_and_option():
    assert set(structs.TYPES.values()) == {each.name for each in NARROWEST_FIRST}
    for table, choices in ((structs.COMPUTE_TYPES, ComputeType), (structs.EPILOGS, Epilog), (structs.ALGOS, GemmAlgo)):
        assert set(table.values()) == set(choices)


def defaults_in_c(built, folder, compiler, standard):
    """The fields' offsets, then the words of a new config and of new column-major descriptors."""
    lines = "".join(f'printf("%d ", (int)offsetof(distgemm_{name}, {field}));' for name, field in FIELDS)
    (source := folder / "structs.c").write_text(f"""
        #include <distgemm_quda.h>
        #include <stdio.h>
        static void words(const void *start, size_t size) {{
            for (size_t at = 0; at < size; at += 8) {{
                long long word;
                memcpy(&word, (const char *)start + at, 8);
                printf("%lld ", word);
            }}
        }}
        int main(void) {{
            distgemm_config config = distgemm_config_init();
            distgemm_desc desc = distgemm_desc_init(DISTGEMM_INT8, 2, 3, 5);
            distgemm_grouped_desc grouped = distgemm_grouped_desc_init(DISTGEMM_FLOAT16, 7, NULL, NULL, NULL);
            desc.order = grouped.order = DISTGEMM_ORDER_COL;
            {lines}
            words(&config, sizeof config), words(&desc, sizeof desc), words(&grouped, sizeof grouped);
            return *distgemm_last_error();
        }}\n""")
    return [*map(int, launch(built.compile(source, standard, "-pedantic", compiler=compiler)).stdout.split())]


@pytest.mark.parametrize(("compiler", "standard"), [("cc", "-std=c99"), ("g++", "-std=c++11")])
def test_c_and_python_agree_on_the_structs(built, tmp_path, compiler, standard):
    printed = defaults_in_c(built, tmp_path, compiler, standard)
    assert printed[: len(OFFSETS)] == OFFSETS
    assert 8 * len(printed[len(OFFSETS) :]) == sum(
        map(ctypes.sizeof, (structs.Config, structs.Desc, structs.GroupedDesc))
    )


def test_fortran_and_c_agree_on_the_structs(built, tmp_path):
    declarations = "\n".join(f"type(distgemm_{name}), target :: {name}" for name in STRUCTS)
    lines = "\n".join(f"print *, loc({name}%{field}) - loc({name})" for name, field in FIELDS)
    (source := tmp_path / "structs.f90").write_text(f"""
        use distgemm
        {declarations}
        desc = distgemm_desc(dtype=DISTGEMM_INT8, m=2, n=3, k=5)
        grouped_desc = distgemm_grouped_desc(dtype=DISTGEMM_FLOAT16, count=7)
        {lines}
        print *, transfer(config, [DISTGEMM_UNSET]), transfer(desc, [DISTGEMM_UNSET])
        print *, transfer(grouped_desc, [DISTGEMM_UNSET])
        end\n""")
    printed = launch(built.compile(source, compiler="gfortran")).stdout
    assert [*map(int, printed.split())] == defaults_in_c(built, tmp_path, "cc", "-std=c99")


def test_the_libraries_link_no_mpi_and_export_only_their_own_names(built):
    need("readelf", "nm")
    for name in ("libdistgemm.so", "libdistgemm_quda.so", "libdistgemm_scalapack.so"):
        needed = re.findall(r"NEEDED.*\[(.*)\]", launch("readelf", "-d", built.lib / name).stdout)
        assert needed and not [each for each in needed if re.search("mpi|cuda|scalapack", each)]
        exported = re.findall(r" [TDB] (\w+)", launch("nm", "-D", built.lib / name).stdout)
        assert not [
            x for x in exported if not re.fullmatch(r"distgemm_\w+|blasGEMMQuda|p[sdcz](gemm|syrk|herk)_|_\w+", x)
        ]


def test_without_fortran_from_a_copy_that_then_changes_and_goes(built, tmp_path):
    """The library finds the package by itself, whatever the host's variables say, and names what is wrong."""
    home, prefix = tmp_path / 'ünï "code" ??/', tmp_path / "a prefix"
    shutil.copytree(ROOT / "distgemm", home / "distgemm")
    done = python("-m", "distgemm", "build-c", "--prefix", prefix, "--fc", "none", cwd=home)
    assert "Fortran module was not compiled" in done.stdout and (prefix / "include" / "distgemm.f90").exists()
    assert not list(prefix.rglob("*fortran*"))

    program = Installation(prefix, tmp_path).compile("smallest.c", compiler="cc")
    hostile = {"PYTHONHOME": "/nowhere", "PYTHONPATH": "/nowhere", "LC_ALL": "C"} | ON_CPU
    assert launch(program, environment=hostile).stdout == "19 22 43 50\n"
    with (home / "distgemm" / "capi" / "include" / "distgemm.h").open("a") as header:
        header.write("/* a later release */\n")
    assert re.search("have changed.*build-c` again", launch(program, status=5).stdout)
    (home / "distgemm" / "capi" / "entry.py").write_text("raise SystemExit('it tried to exit')")
    assert "cannot load the distgemm package: it tried to exit" in launch(program, status=5).stdout


def test_a_python_that_has_gone(built, tmp_path):
    (gone := tmp_path / "python").symlink_to(sys.executable)
    run = "import sys, distgemm.cli as c; sys.executable = sys.argv[1]; sys.exit(c.main(sys.argv[2:]))"
    python("-c", run, gone, "build-c", "--prefix", tmp_path, "--fc", "none")
    gone.unlink()
    program = Installation(tmp_path, tmp_path).compile("smallest.c", compiler="cc")
    assert f"built for {gone}, which is missing" in launch(program, status=5).stdout


def test_a_failed_build_installs_nothing(built, tmp_path):
    prefix, junk = tmp_path / "prefix", tmp_path / "junk"
    junk.touch(0o755)
    for flags, status, message in [
        (["--cc", junk], 2, f"cannot run {junk}"),
        (["--cc", "no-such-cc"], 2, "--cc is 'no-such-cc', which is no program"),
        (["--cc", "cc --no-such-flag"], 1, "this command failed:\ncc --no-such-flag"),
    ]:
        assert message in distgemm("build-c", "--prefix", prefix, *flags, status=status).stderr
        assert not prefix.exists()


def test_building_again_reports_the_files(built):
    found = facts("build-c", "--prefix", built.prefix)
    assert found["files"] == sorted(str(x.relative_to(built.prefix)) for x in built.prefix.rglob("*") if x.is_file())
    assert {"include/distgemm.h", "lib/libdistgemm.so", "lib/pkgconfig/distgemm.pc"} < set(found["files"])
