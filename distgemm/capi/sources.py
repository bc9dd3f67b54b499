"""The files that `build-c` generates from the sources and from the environment that runs it."""

import ctypes
import hashlib
import os
import re
import sys
from pathlib import Path

from distgemm import __version__
from distgemm.capi import structs

HOME = Path(__file__).parent
# For each library beside libdistgemm.so: what pkg-config says of it.
EXTRAS = {
    "fortran": "the Fortran module",
    "quda": "blasGEMMQuda; link it before QUDA",
    "scalapack": "P?GEMM, P?SYRK and P?HERK; link it before ScaLAPACK",
}

# A host's own interpreter keeps its order of search, and gets the build's packages only if they suit it.
_BOOTSTRAP = """\
import importlib.util, site, sys
paths = {paths!a}
if owns_python or (sys.version_info[:2] == {series} and not importlib.util.find_spec("distgemm")):
    for path in paths:
        if path not in sys.path:
            site.addsitedir(path)
if owns_python:
    sys.path[:] = dict.fromkeys(paths + sys.path)
from distgemm.capi import entry, sources
if sources.source_hash() != {source_hash!r}:
    raise ImportError("its C sources have changed since the library was built")
"""

_PKG_CONFIG = """\
prefix=${{pcfiledir}}/../..
libdir=${{prefix}}/lib
includedir=${{prefix}}/include

Name: {name}
Description: {description}
Version: {version}
Cflags: -I${{includedir}}
Libs: -L${{libdir}} -Wl,-rpath,${{libdir}} {libraries}
"""


def fingerprint() -> str:
    """The hash of 0.1.0's C sources. Libraries built from them check for it, and entry.py still serves their calls."""
    return "3972e2808ca362b4"


def source_hash() -> str:
    """A hash of the C sources. They have a private contract with the Python side, so both must be of one release."""
    files = sorted([*HOME.glob("include/*.h"), *HOME.glob("src/*.[ch]")])
    return hashlib.blake2b(b"".join(path.read_bytes() for path in files), digest_size=8).hexdigest()


def _c_string(text: str) -> str:
    letters = (chr(x) if 32 <= x < 127 and chr(x) not in '"\\?' else f"\\{x:03o}" for x in os.fsencode(text))
    return f'"{"".join(letters)}"'


def environment_header() -> str:
    # The first place is the folder of the script or of the command, unless Python was told to leave that out.
    first, *others = paths = [os.path.abspath(path) for path in sys.path]
    if not sys.flags.safe_path and Path(first).resolve() != HOME.parents[1].resolve():
        paths = others
    bootstrap = _BOOTSTRAP.format(paths=paths, series=sys.version_info[:2], source_hash=source_hash())
    return f"#define PYTHON_EXECUTABLE {_c_string(sys.executable)}\n#define BOOTSTRAP {_c_string(bootstrap)}\n"


def constants(header: str = "distgemm.h") -> dict[str, int]:
    text = (HOME / "include" / header).read_text()
    return {name: int(value) for name, value in re.findall(r"\b(DISTGEMM_\w+) = (-?\d+)", text)}


def fortran_module() -> str:
    lines = [f"  integer(c_int), parameter, public :: {name} = {value}" for name, value in constants().items()]
    values = {"CONSTANTS": "\n".join(lines), "CONFIG_SIZE": ctypes.sizeof(structs.Config)}
    values |= {"DESC_SIZE": ctypes.sizeof(structs.Desc), "GROUPED_DESC_SIZE": ctypes.sizeof(structs.GroupedDesc)}
    return _filled("distgemm.f90.in", values)


def _filled(template: str, values: dict[str, object]) -> str:
    return re.sub(r"@(\w+)@", lambda match: str(values[match[1]]), (HOME / "src" / template).read_text())


def package_files(extras: list[str]) -> dict[str, str]:
    """The files of pkg-config and CMake, by their place under the prefix. Both find the prefix from that place."""
    packages = {"distgemm": ("Matrix products on many GPUs", "-ldistgemm")}
    packages |= {f"distgemm-{x}": (f"distgemm: {EXTRAS[x]}", f"-ldistgemm_{x} -ldistgemm") for x in extras}
    files = {
        f"lib/pkgconfig/{name}.pc": _PKG_CONFIG.format(name=name, description=text, version=__version__, libraries=link)
        for name, (text, link) in packages.items()
    }
    for name in ("distgemmConfig.cmake", "distgemmConfigVersion.cmake"):
        values: dict[str, object] = {"EXTRAS": " ".join(extras), "VERSION": re.findall(r"[\d.]*\d", __version__)[0]}
        files[f"lib/cmake/distgemm/{name}"] = _filled(f"{name}.in", values)
    return files
