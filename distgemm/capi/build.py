"""Compiles the libraries for the running Python, and installs them."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from distgemm.capi import sources
from distgemm.errors import ArgumentError, DistGemmError, UnsupportedError

_C_COMPILERS = ("cc", "gcc", "clang")
_FORTRAN_COMPILERS = ("gfortran", "ifx", "nvfortran", "flang")
_NEEDS_DEVELOPMENT_FILES = (
    "install Python's development files (python3-dev or python3-devel), or use a Python built with --enable-shared"
)


class Built(NamedTuple):
    """What `build` has installed, and the compilers that it used."""

    files: list[str]  # under the prefix
    c_compiler: list[str]
    fortran_compiler: list[str] | None


def _words(text: str, what: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ArgumentError(f"{what} is {text!r}, which has {str(error).lower()}") from None


def _flags(*variables: str) -> list[str]:
    return [word for variable in variables for word in _words(os.environ.get(variable, ""), variable)]


def _compiler(given: str | None, variable: str, usual: Sequence[str]) -> list[str] | None:
    name = f"--{variable.lower()}" if given else variable
    command = _words(given or os.environ.get(variable, ""), name)
    if command == ["none"]:
        return None
    if not command:
        return next(([each] for each in usual if shutil.which(each)), None)
    if not (found := shutil.which(command[0])):
        raise ArgumentError(f"{name} is {shlex.join(command)!r}, which is no program on the PATH")
    return [os.path.abspath(found) if os.sep in command[0] else command[0], *command[1:]]


def python_files() -> tuple[Path, Path]:
    """The folder of Python.h, and the shared library. Some static builds, such as conda's, have one beside them."""
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        raise UnsupportedError(f"{headers} has no Python.h; {_NEEDS_DEVELOPMENT_FILES}")
    name, configured = f"libpython{sysconfig.get_config_var('LDVERSION')}.so", Path(sysconfig.get_config_var("LIBDIR"))
    folders = Path(sys.base_prefix, "lib"), configured, configured / (sysconfig.get_config_var("MULTIARCH") or "")
    for library in (folder / (name + version) for folder in folders for version in (".1.0", "")):
        if library.exists():
            return headers, library
    raise UnsupportedError(f"{sys.executable} has no {name} to embed; {_NEEDS_DEVELOPMENT_FILES}")


def _run(command: Sequence[object], folder: Path) -> None:
    words = [*map(str, command)]
    try:
        done = subprocess.run(words, cwd=folder, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise ArgumentError(f"cannot run {words[0]}: {error.strerror}; name another compiler") from None
    if done.returncode:
        raise DistGemmError(f"this command failed:\n{shlex.join(words)}\n{done.stdout}{done.stderr}".rstrip())


def _link_flags(name: str, needs: Path) -> list[object]:
    # Unlike a RUNPATH, an RPATH comes before LD_LIBRARY_PATH, where a site's modules may put another libpython.
    search = needs.parent if needs.is_absolute() else "$ORIGIN"
    paths = "-Wl,--disable-new-dtags", "-Xlinker", "-rpath", "-Xlinker", search
    return ["-shared", "-o", f"../lib/{name}", f"-Wl,-soname,{name}", *paths, *_flags("LDFLAGS"), needs]


def _compile(stage: Path, cc: list[str], fc: list[str] | None) -> None:
    headers, libpython = python_files()
    include, src, core = stage / "include", sources.HOME / "src", Path("../lib/libdistgemm.so")
    work = stage / "work"
    work.mkdir()
    (work / "environment.h").write_text(sources.environment_header())
    c = [*cc, "-std=gnu11", "-O2", "-fPIC", "-pthread", "-D_GNU_SOURCE=1", "-I.", f"-I{include}", *_flags("CFLAGS")]
    # Python cannot be unloaded, so neither may the library that has started it.
    files = [src / name for name in ("distgemm.c", "embed.c", "devices.c")]
    _run([*c, f"-I{headers}", *files, *_link_flags(core.name, libpython), "-Wl,-z,nodelete", "-ldl", "-lm"], work)
    _run([*c, src / "quda.c", *_link_flags("libdistgemm_quda.so", core)], work)
    # ScaLAPACK and MPI are bound on first use, and MPI keeps pointers to this library's callbacks.
    files = [src / name for name in ("scalapack.c", "grids.c", "cost.c")]
    binding = "-fplt", "-Wl,-z,lazy", "-Wl,-z,nodelete"
    _run([*c, *files, *_link_flags("libdistgemm_scalapack.so", core), *binding, "-ldl", "-lm"], work)
    if fc:
        # Compilers name the folder for modules in different ways, but all default to the current one.
        fortran = [*fc, "-O2", "-fPIC", *_flags("FFLAGS"), "distgemm.f90"]
        _run([*fortran, *_link_flags("libdistgemm_fortran.so", core)], include)
    shutil.rmtree(work)


def _install(stage: Path, prefix: Path) -> list[str]:
    """Copies the staged files and returns their names. Each replacement is atomic, so running programs go on."""
    files = sorted(str(path.relative_to(stage)) for path in stage.rglob("*") if path.is_file())
    for name in files:
        (prefix / name).parent.mkdir(parents=True, exist_ok=True)
        new = (prefix / name).with_name(f".distgemm-{os.getpid()}")
        try:
            shutil.copy(stage / name, new)
            new.replace(prefix / name)
        finally:
            new.unlink(missing_ok=True)
    return files


def build(prefix: Path, c_compiler: str | None = None, fortran_compiler: str | None = None) -> Built:
    """Compiles the libraries and installs them under `prefix`. Nothing is installed unless all has compiled."""
    cc, fc = _compiler(c_compiler, "CC", _C_COMPILERS), _compiler(fortran_compiler, "FC", _FORTRAN_COMPILERS)
    if cc is None:
        raise UnsupportedError(f"there is no C compiler ({', '.join(_C_COMPILERS)}); name one with --cc")
    texts = sources.package_files([name for name in sources.EXTRAS if fc or name != "fortran"])
    texts |= {f"include/{path.name}": path.read_text() for path in sources.HOME.glob("include/*.h")}
    texts["include/distgemm.f90"] = sources.fortran_module()
    with tempfile.TemporaryDirectory(prefix="distgemm-") as folder:
        stage = Path(folder)
        for name, text in texts.items():
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            (stage / name).write_text(text)
        _compile(stage, cc, fc)
        try:
            return Built(_install(stage, prefix), cc, fc)
        except OSError as error:
            raise ArgumentError(f"cannot install under {prefix}: {error}; choose another --prefix") from None
