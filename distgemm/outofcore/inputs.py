"""A job's input files: their types, and converted copies of those that cannot be mapped as they are."""

import os
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

import numpy as np

from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.layout.indices import Shape
from distgemm.outofcore.files.arrays import Array, Block, Contiguous, FileArray, described, slices, writing
from distgemm.outofcore.files.decoding import repeated, transposed
from distgemm.outofcore.files.registry import Locator, open_array
from distgemm.outofcore.settings import JobSettings
from distgemm.outofcore.shared_file import SharedFile, reserve
from distgemm.outofcore.supervisor import Supervisor
from distgemm.problem import elements as el
from distgemm.problem.block_scales import BLOCK, block_shapes
from distgemm.problem.elements import ElementType, element_type

_ROUND_SECONDS = 0.2  # between two looks at the other ranks and at signals
_EXACT_INTEGERS = 2**53


@dataclass(frozen=True)
class Input:
    """An array in a file, and how the library is to get it."""

    locator: Locator
    stored: FileArray
    type: ElementType  # in which the library gets it
    is_bits: bool = False  # whether the stored elements are that type under another name
    rounding_flag: str | None = None  # that would allow integers to be rounded; None if they may be

    @property
    def nbytes(self) -> int:
        return prod(self.stored.shape) * self.type.size

    @property
    def is_mappable(self) -> bool:
        stored = self.stored
        is_typed = self.is_bits or stored.dtype == self.type.dtype
        return isinstance(stored, Contiguous) and is_typed and not stored.offset % self.type.real.size

    def blocks(self, rank: int, ranks: int) -> Iterator[Block]:
        for starts, values in self.stored.blocks(rank, ranks):
            if values.dtype.kind in "iu" and values.itemsize == 8 and self.rounding_flag:
                largest = max(int(values.max()), -int(values.min()))
                if largest > _EXACT_INTEGERS:
                    raise ArgumentError(
                        f"{self.locator} holds an integer of magnitude {largest}, beyond the 2^53 up to which float64 "
                        f"is exact; round it: {self.rounding_flag} float64"
                    )
            with np.errstate(all="ignore"):
                converted = values.view(self.type.dtype) if self.is_bits else values.astype(self.type.dtype, copy=False)
            yield starts, converted

    def map(self) -> Array:
        assert isinstance(self.stored, Contiguous)
        return replace(self.stored, dtype=self.type.dtype).map()

    def load(self) -> Array:
        whole = np.empty(self.stored.shape, self.type.dtype, "F" if self.stored.is_fortran else "C")
        for starts, values in self.blocks(0, 1):
            whole[slices(starts, values.shape)] = values
        return whole

    def copy(self, path: Path, supervisor: Supervisor, spans_nodes: bool) -> Array:
        """The map of a contiguous copy at `path`, for which each element is decoded once. Collective."""
        team, phase = supervisor.team, f"converting {self.locator}"
        copy = Contiguous(path, self.stored.shape, self.type.dtype, 0, self.stored.is_fortran)
        pending = self.blocks(team.rank, team.size)

        def create() -> None:
            with writing(path), path.open("xb") as file:
                reserve(file.fileno(), copy.end)

        def convert_some() -> int:
            count, deadline = 0, time.monotonic() + _ROUND_SECONDS
            with closing(SharedFile(copy, path, spans_nodes)) as file:
                for starts, values in pending:
                    file.write(starts, values)
                    count += values.size
                    if time.monotonic() > deadline:
                        break
            return count

        supervisor.on_first_rank(create, phase)
        done = 0
        with supervisor.progress(phase, prod(copy.shape)) as show:
            # The last round finds nothing to do, and lets each decoder finish its own checks.
            while count := sum(supervisor.allgather_checked(convert_some, phase)):
                show(done := done + count)
                supervisor.stop_if_asked()
        return supervisor.on_each_rank(copy.map, phase)


def _typed(locator: Locator, stored: FileArray, role: str, declared: ElementType | None, flag: str) -> Input:
    dtype = stored.dtype
    is_opaque = dtype.type is np.void and not (dtype.fields or dtype.subdtype) and dtype.itemsize in (1, 2)
    if is_opaque or (dtype == np.uint8 and declared in el.FP8):
        if not declared or declared.size != dtype.itemsize:
            raise ArgumentError(f"{locator} holds plain bytes, as NumPy stores bfloat16 and fp8; name its type: {flag}")
        return Input(locator, stored, declared, is_bits=True)
    # The library multiplies int8, and adds int32 to such a product.
    is_kept = dtype.name == "int8" or (dtype.name == "int32" and role in ("c", "bias"))
    if (dtype.kind in "biu" and not is_kept) or dtype.name == "float8_e8m0fnu":
        return Input(locator, stored, el.FLOAT64, rounding_flag=None if declared else flag)
    if dtype.type in (np.longdouble, np.clongdouble):
        wide = el.COMPLEX128 if dtype.kind == "c" else el.FLOAT64
        if not declared:
            raise UnsupportedError(
                f"{locator} holds long doubles ({dtype}), which distgemm does not multiply; round them: {flag} {wide}. "
                "They are 80 bits on x86 and quad precision elsewhere, so do that on the kind of CPU that wrote them"
            )
        return Input(locator, stored, wide)
    return Input(locator, stored, element_type(dtype, f"the type of {locator}"))


def open_inputs(settings: JobSettings) -> dict[str, Input]:
    """The inputs by role, from their headers alone."""
    inputs = {}
    for role, locator in settings.inputs.items():
        # A bias or a scale in plain bytes is taken to have the result's type.
        letter = role if role in ("a", "b", "c") else "d"
        declared, raw = settings.declared_type(f"type_{letter}"), settings.raw.get(role)
        if raw and raw.dtype is None and raw.shape is not None and declared and letter == role:
            raw = raw._replace(dtype=declared.dtype)
        stored = open_array(locator, raw)
        if len(stored.shape) < 2 and role in ("a", "b") and settings.einsum is None:
            raise ArgumentError(f"{locator} has shape {stored.shape}, but a matrix needs two or more axes")
        inputs[role] = _typed(locator, stored, role, declared, f"--type-{letter}")
    for role in "ab":
        if scale := inputs.get(f"{role}_scale"):
            inputs[f"{role}_scale"] = _oriented(scale, inputs[role], role, settings.transposition(role) != "N")
    return inputs


def _is_array_of(given: Input, other: Input, name: str) -> bool:
    """Whether `given` is the array of that name in the file of `other`."""
    is_same_name = (given.locator.name or "").strip("/").removesuffix(".npy") == name.strip("/")
    return is_same_name and os.path.samefile(given.locator.path, other.locator.path)


def _oriented(scale: Input, matrix: Input, role: str, is_transposed: bool) -> Input:
    """Scales with two axes as the library takes them. Files lay them along the matrix as that is stored."""
    shape, way = scale.stored.shape, -1 if is_transposed else 1
    lines, k = matrix.stored.shape[-2:][:: way if role == "a" else -way]
    if len(shape) != 2 or shape == (1, 1):
        return scale
    blocks = {own[::way]: block for own, block in block_shapes(f"{role}_scale", lines, k).items()}
    axis, library_axis = int(shape[0] == 1), int(role == "b")
    line, is_along_k = ("row", "column")[library_axis], axis != library_axis ^ is_transposed
    is_its_own = any(_is_array_of(scale, matrix, name) for name in matrix.stored.scales)
    is_vector = shape in ((lines, 1), (1, lines))
    # Checkpoints give their block scales this name.
    if shape in blocks and (not is_vector or (is_along_k and is_its_own and str(scale.locator).endswith("_inv"))):
        return _for_each_line(scale, blocks[shape], library_axis, lines, is_transposed)
    if shape in blocks and is_along_k:
        doubt = (
            f"{scale.locator} has the shape {shape}, which fits one scale for each {line} of the result, and also one "
            f"for each block of {BLOCK} terms; save the first with one axis, or repeat the second to {(lines, lines)}"
        )
        if is_its_own or axis != library_axis:
            raise ArgumentError(doubt)
        return replace(scale, stored=described(scale.stored, note=f"{doubt}. It is taken for the first"))
    if 1 not in shape or (shape[::way] in blocks and lines not in shape):
        raise ArgumentError(
            f"{scale.locator} has the shape {shape}, but scales for blocks of {BLOCK} lie along {matrix.locator} as it "
            f"is stored, and need the shape {' or '.join(map(str, blocks))}; check --trans-{role}"
        )
    if is_along_k and shape[axis] == k and (is_its_own or axis != library_axis):
        raise ArgumentError(
            f"{scale.locator} has the shape {shape}, so it scales the {('rows', 'columns')[axis]} of {matrix.locator}, "
            f"which this product sums over; check --trans-{role}, or if it scales the result's "
            f"{line}s, save it with one axis"
        )
    if axis == library_axis:
        return scale
    return replace(scale, stored=described(transposed(scale.stored), "transposed"))


def _for_each_line(scale: Input, block: Shape, axis: int, lines: int, is_transposed: bool) -> Input:
    """Block scales for each row of op(A) or column of op(B), since a part of the result may begin inside a block."""
    stored = described(transposed(scale.stored), "transposed") if is_transposed else scale.stored
    return replace(scale, stored=repeated(stored, axis, BLOCK, lines) if block[axis] > 1 else stored)


def notes_on(inputs: dict[str, Input]) -> list[str]:
    """What the user should know about how the files are read."""
    notes = [note for each in inputs.values() for note in each.stored.notes]
    for role, each in inputs.items():
        for name in each.stored.scales:
            if not any(_is_array_of(other, each, name) for other in inputs.values()):
                locator = each.locator._replace(name=name)
                remedy = f"--{role}-scale {locator} multiplies by it" if role in ("a", "b") else "multiply by it first"
                notes.append(f"{each.locator} has the scale {name} beside it, which is not applied; {remedy}")
    return list(dict.fromkeys(notes))
