"""The text of the CUDA kernels, specialised. Nothing here needs a GPU."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import cache
from importlib import resources
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType

KERNELS = "backends/cuda/kernels/"
ELEMENTWISE_THREADS = 256
NVRTC_OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--ftz=false")
OPERAND_TYPES = ("Target", "Source", "C", "Bias", "AScale", "BScale", "DScale")


class Source(NamedTuple):
    text: str
    name: str
    threads: int
    shared_bytes: int = 0
    is_strict: bool = False  # fuses no multiply-add unasked

    @property
    def options(self) -> tuple[str, ...]:
        return (*NVRTC_OPTIONS, "--fmad=false") if self.is_strict else NVRTC_OPTIONS


class Walk(IntEnum):
    """How an elementwise kernel goes over its arrays."""

    ROWS = 0
    TILES = 1
    TABLES = 2


class Elementwise(NamedTuple):
    walk: Walk
    types: tuple[ElementType | None, ...]  # as in OPERAND_TYPES
    math: ElementType | None = None
    wraps: bool = False
    accumulates: bool = False
    scaled: bool = False
    gained: bool = False
    activation: str | None = None
    adds_parts: bool = False
    is_strict: bool = False


def c_type(type_: ElementType | None) -> str:
    if type_ is None:
        return "absent"
    if type_ not in el.NARROWEST_FIRST:
        return f"Bytes<{type_.size}>"
    return "nibble" if type_ is el.INT4 else type_.name


@cache
def _file(name: str) -> str:
    """`name` is relative to the package."""
    return resources.files("distgemm").joinpath(name).read_text(encoding="ascii")


def specialised(
    files: Sequence[str],
    types: Mapping[str, ElementType | None],
    constants: Mapping[str, int],
    tables: Mapping[str, ArrayLike] | None = None,
) -> str:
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


@cache
def elementwise_source(kernel: Elementwise) -> Source:
    constants = {
        "KERNEL": kernel.walk,
        "WRAPS": kernel.wraps,
        "ACCUMULATES": kernel.accumulates,
        "ADDS_PARTS": kernel.adds_parts,
        "SCALED": kernel.scaled,
        "GAINED": kernel.gained,
        "STRICT": kernel.is_strict,
        "ACTIVATION": (None, "relu", "gelu").index(kernel.activation),
    }
    types = {**dict(zip(OPERAND_TYPES, kernel.types)), "Math": kernel.math}
    return Source(
        specialised([KERNELS + "elementwise.cu"], types, constants),
        "elementwise",
        ELEMENTWISE_THREADS,
        is_strict=kernel.is_strict,
    )
