"""Programs built against an earlier release's headers and module work with today's library, and once structs grow."""

import json
import re
import shutil

import pytest
from native.toolchain import ON_CPU, PROGRAMS, Installation, missing, need
from releases import FIRST, HERE, RELEASES
from support.jobs import ROOT, distgemm, launch

from distgemm.capi.build import python_files
from distgemm.errors import UnsupportedError

GROWING = ("distgemm_config", "distgemm_desc")
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
# The next release's structs.py, which also says what it finds in the new field.
GROWN_STRUCTS = """
class Config(Config):
    _fields_ = (("later", c_int64),)

class Desc(Desc):
    _fields_ = (("later", c_int64),)

def struct_at(kind, address, read=struct_at):
    found = read(kind, address)
    __import__("os").write(2, b"later is %d\\n" % found.later)
    return found
"""


def build(folder, package_folder):
    need("cc")
    try:
        python_files()
    except UnsupportedError as error:
        missing(str(error))
    flags = {"CFLAGS": "-O0", "FFLAGS": "-O0"}
    done = distgemm("build-c", "--prefix", folder / "prefix", "--json", cwd=package_folder, environment=flags)
    installation = Installation(folder / "prefix", folder)
    installation.report = json.loads(done.stdout)
    return installation


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    return build(tmp_path_factory.mktemp("today"), ROOT)


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    """A copy of distgemm in which both structs have one more field."""
    folder = tmp_path_factory.mktemp("grown")
    package = shutil.copytree(ROOT / "distgemm", folder / "distgemm")

    def edit(name, pattern, replacement, count):
        (path,) = package.rglob(name)
        text, made = re.subn(pattern, replacement, path.read_text(), flags=re.DOTALL)
        assert made == count
        path.write_text(text)

    names = "|".join(GROWING)
    edit("distgemm.h", rf"(}} (?:{names});)", r"int64_t later;\n\1", 2)
    edit("distgemm.f90.in", rf"(public :: (?:{names})\n.*?)(  end type)", r"\1integer(c_int64_t) :: later = 0\n\2", 2)
    edit("structs.py", r"\Z", lambda _: GROWN_STRUCTS, 1)
    return build(folder, folder)


def compiled(source, include, library):
    """Compiles against the headers in `include`, whichever `library` has."""
    program, link = library.folder / "program", (f"-L{library.lib}", f"-Wl,-rpath,{library.lib}", "-ldistgemm")
    launch("cc", source, f"-I{include}", "-o", program, *link)
    return program


@each_release
@pytest.mark.parametrize("library", ["today", "grown"])
def test_a_c_program(request, release, library):
    done = launch(
        compiled(HERE / "program.c", release / "include", request.getfixturevalue(library)), environment=ON_CPU
    )
    products, smaller, larger = done.stdout.splitlines()
    assert products == "38 44 86 100, 46 68 62 92"
    assert "no release" in smaller and "distgemm_desc_init()" in smaller
    assert "newer distgemm.h" in larger
    assert library == "today" or set(done.stderr.splitlines()) == {"later is 0"}


def test_a_program_for_a_later_release_is_refused(today, grown):
    program = compiled(HERE / "program.c", grown.prefix / "include", today)
    assert re.match(
        r"config.struct_size is \d+.*newer distgemm.h", launch(program, status=1, environment=ON_CPU).stdout
    )


@each_release
def test_a_fortran_program_with_the_grown_library(release, grown, tmp_path):
    need("gfortran")
    launch("gfortran", "-fsyntax-only", release / "include" / "distgemm.f90", cwd=tmp_path)  # leaves distgemm.mod
    link = f"-L{grown.lib}", f"-Wl,-rpath,{grown.lib}", "-ldistgemm_fortran", "-ldistgemm"
    launch("gfortran", PROGRAMS / "calls.f90", "-o", "calls", *link, cwd=tmp_path)
    done = launch(tmp_path / "calls", environment=ON_CPU)
    assert done.stdout == "k is unset, and has no default\n" and "later is 0" in done.stderr


def declarations(include):
    return re.sub(r"/\*.*?\*/", "", "".join(path.read_text() for path in sorted(include.glob("*.h"))), flags=re.DOTALL)


@each_release
def test_constants_fields_defaults_and_prototypes(release, today):
    """One program prints what the release's headers declare, under those headers and under today's."""
    text = declarations(release / "include")
    values = ["DISTGEMM_UNSET", *re.findall(r"\b(DISTGEMM_\w+) = ", text)]
    for body, name in re.findall(r"typedef struct \{(.*?)\} (\w+);", text, re.DOTALL):
        values += [] if name in GROWING else [f"sizeof({name})"]
        for field in re.findall(r"(\w+)(?:\[\d+\])?[,;]", body):
            member = f"(({name} *)0)->{field}"
            values += f"offsetof({name}, {field})", f"sizeof({member})", f"__builtin_classify_type({member})"
            if name in GROWING and field != "struct_size":
                values.append(f"digest(&new_{name}.{field}, sizeof({member}))")
    prototypes = re.findall(r"^(?:distgemm_status |const char \*)distgemm_\w+\(.*?\);", text, re.DOTALL | re.MULTILINE)
    assert len(values) > 300 and len(prototypes) >= 13
    lines = "\n".join(f'printf("{each} = %lld\\n", (long long)({each}));' for each in values)
    (source := today.folder / "layout.c").write_text(f"""
        #include <distgemm_quda.h>
        #include <stdio.h>
        {" ".join(prototypes)} /* a changed one would conflict */
        static unsigned digest(const void *start, size_t size) {{
            unsigned sum = 0;
            while (size--) sum = 257 * sum + ((const unsigned char *)start)[size];
            return sum;
        }}
        int main(void) {{
            distgemm_config new_distgemm_config = distgemm_config_init();
            distgemm_desc new_distgemm_desc = distgemm_desc_init(DISTGEMM_INT8, 2, 3, 5);
            {lines}
        }}\n""")
    old, new = (
        launch(compiled(source, each / "include", today)).stdout.splitlines() for each in (release, today.prefix)
    )
    assert new == old


@each_release
def test_the_libraries_keep_their_names_and_symbols(release, today):
    need("nm", "readelf", "gfortran")
    pinned = json.loads((release / "libraries.json").read_text())
    assert set(pinned["json_keys"]) <= set(today.report) and set(pinned["files"]) <= set(today.report["files"])
    for name, symbols in pinned["symbols"].items():
        assert f"soname: [{name}]" in launch("readelf", "-d", today.lib / name).stdout
        assert set(symbols) <= set(launch("nm", "-D", "--defined-only", today.lib / name).stdout.split())


def test_a_project_that_asks_for_the_first_release(today, tmp_path):
    need("cmake", "make", "pkg-config")
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.16)
        project(old NONE)
        find_package(distgemm 0.1 REQUIRED COMPONENTS quda scalapack)
        find_package(distgemm 99 QUIET)
        if(distgemm_FOUND OR NOT TARGET distgemm::distgemm)
          message(FATAL_ERROR "the wrong package")
        endif()
    """)
    launch("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={today.prefix}")
    environment = {"PKG_CONFIG_PATH": str(today.lib / "pkgconfig")}
    launch("pkg-config", f"--atleast-version={FIRST.name}", "distgemm", environment=environment)
