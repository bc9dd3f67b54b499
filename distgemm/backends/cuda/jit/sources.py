"""The text of the CUDA kernels, specialised. Nothing here needs a GPU."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib import resources
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType

KERNELS = "backends/cuda/kernels/"
NVRTC_OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--ftz=false")


class Source(NamedTuple):
    """A kernel's text, and what compiling and launching it need."""

    text: str
    name: str
    threads: int
    shared_bytes: int = 0  # the most that a launch may ask for
    is_strict: bool = False  # fuses no multiply-add unasked
    is_specific: bool = False  # has instructions that no later architecture keeps

    @property
    def options(self) -> tuple[str, ...]:
        return (*NVRTC_OPTIONS, "--fmad=false") if self.is_strict else NVRTC_OPTIONS


class Design(NamedTuple):
    """A product kernel for one exact shape."""

    source: Source
    group: int = 1  # matrices for each block


def c_type(type_: ElementType | None) -> str:
    if type_ is None:
        return "absent"
    if type_ not in el.NARROWEST_FIRST:
        return f"Bytes<{type_.size}>"
    return "nibble" if type_ is el.INT4 else type_.name


@cache
def _file(name: str) -> str:
    """The text of a file, named relative to the package."""
    return resources.files("distgemm").joinpath(name).read_text(encoding="ascii")


def specialised(
    files: Sequence[str],
    types: Mapping[str, ElementType | None],
    constants: Mapping[str, int],
    tables: Mapping[str, ArrayLike] | None = None,
) -> str:
    """The files' text, after the element types and the given typedefs, macros and tables."""
    typedefs = "".join(f"typedef {c_type(type_)} {name};\n" for name, type_ in types.items())
    defines = "".join(f"#define {name} ({int(value)})\n" for name, value in constants.items())
    return "".join(
        [
            _file("backends/cuda/jit/elements.cuh"),
            typedefs,
            defines,
            *map(_table, (tables or {}).items()),
            *map(_file, files),
        ]
    )


def _table(named: tuple[str, ArrayLike]) -> str:
    values = np.asarray(named[1], np.float64)
    extents, entries = "".join(f"[{n}]" for n in values.shape), ", ".join(map(repr, values.ravel().tolist()))
    return f"__device__ const double {named[0]}{extents} = {{{entries}}};\n"
