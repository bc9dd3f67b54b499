"""The two ways in which an array lies in a file, and what every format's reader checks."""

import mmap
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from itertools import islice
from math import prod
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from distgemm.errors import ArgumentError, DistGemmError
from distgemm.layout.indices import Shape
from distgemm.layout.view import View, blocks, merge_axes
from distgemm.quantities import format_bytes

Array = NDArray[Any]
Block = tuple[Shape, Array]  # where it starts in the whole array, and its values
Window = tuple[Shape, Shape]  # starts and extents
MOST_AXES = 16
MOST_BYTES = 1 << 56
BLOCK_ELEMENTS = 1 << 18  # of the blocks in which arrays are decoded, converted and transposed
_WRITE_BYTES = 1 << 30  # Linux writes less than 2 GiB in one call
_NAMES_SHOWN = 40


@dataclass(frozen=True, kw_only=True)
class _Remarks:
    """What a reader has to say about an array, besides where it lies."""

    # What is applied that release 0.1.0 did not apply, such as "column-major". Resume records hold these words.
    decoding: str = ""
    notes: tuple[str, ...] = field(default=(), compare=False)  # for the user
    scales: tuple[str, ...] = field(default=(), compare=False)  # the arrays in the same file that seem to scale it

    @property
    def remarks(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(_Remarks)}


@dataclass(frozen=True)
class Contiguous(_Remarks):
    """Dense elements at a known place in a file, which any rank can map or write."""

    path: Path
    shape: Shape
    dtype: np.dtype[Any]
    offset: int = 0
    is_fortran: bool = False

    @property
    def end(self) -> int:
        return self.offset + prod(self.shape) * self.dtype.itemsize

    @property
    def paths(self) -> tuple[Path, ...]:
        return (self.path,)

    def map(self) -> Array:
        """A read-only array, of which nothing is read before it is used."""
        if self.end == self.offset:
            return np.empty(self.shape, self.dtype)
        start = self.offset - self.offset % mmap.ALLOCATIONGRANULARITY
        with reading(self.path, "whole"), self.path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), self.end - start, access=mmap.ACCESS_READ, offset=start)
        return np.ndarray(self.shape, self.dtype, memory, self.offset - start, order="F" if self.is_fortran else "C")

    def blocks(self, rank: int, ranks: int) -> Iterator[Block]:
        return _dealt_blocks(self.map(), self.is_fortran, rank, ranks)

    def write(self, descriptor: int, starts: Shape, values: Array) -> None:
        """Writes a block's bytes alone. A shared map would write whole pages, which other nodes write to as well."""
        step = -1 if self.is_fortran else 1
        file, values = View.dense(self.shape[::step]), values.T if self.is_fortran else values
        window = file.window(starts[::step], values.shape)
        for first, shape in blocks(values.shape, values.size if values.flags.c_contiguous else BLOCK_ELEMENTS):
            (view,) = merge_axes([window.window(first, shape)])
            places = np.array(view.offset)
            for extent, stride in list(zip(view.shape, view.strides))[: len(view.shape) - (view.strides[-1] == 1)]:
                places = np.add.outer(places, np.arange(extent) * stride)
            runs = np.ascontiguousarray(values[slices(first, shape)]).reshape(places.size, -1).view(np.uint8)
            for place, run in zip(places.ravel() * self.dtype.itemsize + self.offset, runs):
                done = 0
                while done < len(run):
                    done += os.pwrite(descriptor, run[done : done + _WRITE_BYTES].data, place + done)


@dataclass(frozen=True)
class Encoded(_Remarks):
    """Elements that have to be decoded, because they are compressed, packed, or do not lie in one piece."""

    paths: tuple[Path, ...]  # every file that they come from
    shape: Shape
    dtype: np.dtype[Any]
    is_fortran: bool  # whether the blocks make longer runs in a column-major copy
    # Of a rank and the rank count; together they tile the array.
    blocks: Callable[[int, int], Iterator[Block]] = field(compare=False)
    block_bytes: int = 0  # the memory that the library needs for a block, if that may be much


FileArray = Contiguous | Encoded
_FileArray = TypeVar("_FileArray", bound=FileArray)


def described(stored: _FileArray, decoding: str = "", note: str = "") -> _FileArray:
    """The same array, with one more word on its decoding, or one more note."""
    words = ", ".join(filter(None, (stored.decoding, decoding)))
    return replace(stored, decoding=words, notes=(*stored.notes, note) if note else stored.notes)


def _dealt_blocks(whole: Array, is_fortran: bool, rank: int, ranks: int) -> Iterator[Block]:
    step = -1 if is_fortran else 1
    for starts, shape in islice(blocks(whole.shape[::step], BLOCK_ELEMENTS), rank, None, ranks):
        yield starts[::step], whole[slices(starts[::step], shape[::step])]


def sliced(
    path: Path, shape: Shape, dtype: np.dtype[Any], is_fortran: bool, load: Callable[[], Array], loaded_bytes: int = 0
) -> Encoded:
    """An array that a library returns whole: as a map, which all ranks share, or in `loaded_bytes` on one rank."""

    def decode(rank: int, ranks: int) -> Iterator[Block]:
        if not prod(shape) or (loaded_bytes and rank):
            return
        whole = load()
        if whole.shape != shape:
            raise ArgumentError(f"{path} holds an array of shape {whole.shape}, but its header promised {shape}")
        for starts, values in _dealt_blocks(whole, is_fortran, rank, 1 if loaded_bytes else ranks):
            yield starts, values.astype(dtype, copy=False)

    return Encoded((path,), shape, dtype, is_fortran, decode, loaded_bytes)


def slices(starts: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + extent) for start, extent in zip(starts, shape))


def run_length(shape: Shape, box: Shape, is_fortran: bool) -> int:
    """How many elements of a box lie next to each other in a dense array."""
    shape, box = (shape[::-1], box[::-1]) if is_fortran else (shape, box)
    return prod(box[max((axis for axis in range(len(shape)) if box[axis] < shape[axis]), default=0) :])


def checked_shape(shape: Any, itemsize: int, label: object) -> Shape:
    """The shape that a header states. A scalar counts as a vector of one."""
    if not isinstance(shape, list | tuple) or any(type(extent) is not int or extent < 0 for extent in shape):
        raise ArgumentError(f"{label} has the shape {shape!r:.80}, which is not a list of whole numbers")
    if len(shape) > MOST_AXES:
        raise ArgumentError(f"{label} has {len(shape)} axes; at most {MOST_AXES} are supported")
    if prod(max(extent, 1) for extent in shape) * max(itemsize, 1) > MOST_BYTES:
        raise ArgumentError(f"{label} has a shape that is too large; at most {format_bytes(MOST_BYTES)} are supported")
    return tuple(shape) or (1,)


def check_whole(array: Contiguous, size: int, label: object) -> Contiguous:
    if array.end > size:
        raise ArgumentError(
            f"{label} is cut short: it has {size} bytes, but {array.dtype} of shape {array.shape} needs {array.end}"
        )
    return array


def listing(path: Path, names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
    return f"{', '.join(names[:_NAMES_SHOWN])}{more}; name one, as in {path}:{names[0]}"


def chosen_name(path: Path, name: str | None, names: Sequence[str]) -> str:
    if not names:
        raise ArgumentError(f"{path} holds no array")
    if name is None and len(names) > 1:
        raise ArgumentError(f"{path} holds {len(names)} arrays: {listing(path, names)}")
    if name is not None and name not in names:
        raise ArgumentError(f"{path} holds no array named {name!r}, but {listing(path, names)}")
    return names[0] if name is None else name


@contextmanager
def reading(path: object, expected: str) -> Iterator[None]:
    """Turns a library's many kinds of exception into ArgumentError, and mutes warnings that all ranks would repeat."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except DistGemmError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno and error.filename:
            raise ArgumentError(f"cannot read {path}: {os.strerror(error.errno)}") from None
        raise ArgumentError(f"{path} is not {expected}: {str(error)[:300] or type(error).__name__}") from None


@contextmanager
def writing(path: object, kind: type[DistGemmError] = DistGemmError) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(f"cannot write {path}: {os.strerror(error.errno) if error.errno else error}") from None
