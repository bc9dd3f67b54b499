"""From stored numbers to the array that they stand for. Each step takes a stored array and returns one, unread."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.layout.indices import Shape
from distgemm.outofcore.files.arrays import Array, Block, Contiguous, Encoded, FileArray, described, sliced


def converted(stored: FileArray, dtype: np.dtype[Any], convert: Callable[[Shape, Array], Array]) -> Encoded:
    """The array whose blocks `convert` makes from the start and the values of each stored one."""

    def blocks(rank: int, ranks: int) -> Iterator[Block]:
        for starts, values in stored.blocks(rank, ranks):
            yield starts, convert(starts, values)

    if isinstance(stored, Encoded):
        return replace(stored, dtype=dtype, blocks=blocks)
    return Encoded(stored.paths, stored.shape, dtype, stored.is_fortran, blocks, **stored.remarks)


def transposed(stored: FileArray) -> FileArray:
    """The array with its axes reversed."""

    def blocks(rank: int, ranks: int) -> Iterator[Block]:
        for starts, values in stored.blocks(rank, ranks):
            yield starts[::-1], values.T

    turned = replace(stored, shape=stored.shape[::-1], is_fortran=not stored.is_fortran)
    return turned if isinstance(turned, Contiguous) else replace(turned, blocks=blocks)


def repeated(stored: FileArray, axis: int, times: int, extent: int) -> FileArray:
    """The array with each element repeated along an axis, and cut off at `extent`."""

    def blocks(rank: int, ranks: int) -> Iterator[Block]:
        for starts, values in stored.blocks(rank, ranks):
            first = starts[axis] * times
            taken = np.arange(min(values.shape[axis] * times, extent - first)) // times
            yield (*starts[:axis], first, *starts[axis + 1 :]), values.take(taken, axis)

    shape = *stored.shape[:axis], extent, *stored.shape[axis + 1 :]
    return replace(converted(stored, stored.dtype, lambda starts, values: values), shape=shape, blocks=blocks)


def noting_pages(stored: FileArray, label: str) -> FileArray:
    """With a note if it is a batch, since column-major languages keep their matrices in the first two axes."""
    if len(stored.shape) <= 2:
        return stored
    return described(
        stored,
        note=f"{label} has the shape {stored.shape}, as in the program that saved it, and its last two axes are taken "
        "as the matrices; if the first two are meant, permute it before saving",
    )


def complex_type(part: np.dtype[Any], label: object) -> np.dtype[Any]:
    """The complex type that holds a real and an imaginary part of this type exactly."""
    if part.kind == "f" and part.itemsize <= 8:
        return np.result_type(part, np.complex64)
    if part.kind in "iu" and part.itemsize <= 4:
        return np.dtype(np.complex128)
    raise UnsupportedError(f"{label} has complex parts of {part}, which complex128 cannot hold; save them as float64")


def joined(real: Array, imaginary: Array, dtype: np.dtype[Any]) -> Array:
    """Complex values from their parts. Arithmetic would spread an infinity or a NaN to the other part."""
    values = real.astype(dtype)
    values.imag = imaginary
    return values


def as_complex(stored: FileArray, label: object) -> FileArray:
    """The complex array whose real and imaginary parts lie along a last axis of 2."""
    if stored.shape[-1] != 2:
        raise ArgumentError(f"{label} cannot be read as complex: its shape {stored.shape} does not end in an axis of 2")
    shape, part, dtype = stored.shape[:-1] or (1,), stored.dtype, complex_type(stored.dtype, label)
    stored = described(stored, "complex pairs")
    if isinstance(stored, Contiguous) and not stored.is_fortran and part.kind == "f" and part.itemsize >= 4:
        return replace(stored, shape=shape, dtype=dtype.newbyteorder(part.byteorder))
    # Row-major blocks hold both parts of their elements.
    pairs = sliced(stored.path, stored.shape, part, False, stored.map) if isinstance(stored, Contiguous) else stored

    def blocks(rank: int, ranks: int) -> Iterator[Block]:
        for starts, values in pairs.blocks(rank, ranks):
            if values.shape[-1] != 2:
                raise UnsupportedError(f"{label} keeps its real and imaginary parts apart; save it as a complex array")
            yield starts[:-1] or (0,), np.atleast_1d(joined(values[..., 0], values[..., 1], dtype))

    return replace(pairs, shape=shape, dtype=dtype, blocks=blocks, **stored.remarks)


def with_scales(stored: FileArray, name: str, names: Iterable[str]) -> FileArray:
    """Records which of the other arrays are named as checkpoints name the scale of this one."""
    start = max(name.rfind("."), name.rfind("/")) + 1
    layer, own = re.escape(name[:start]), re.escape(name[start:])
    spellings = [rf"{own}[._]\w*scale\w*", rf"scale[._]{own}"]
    if stored.dtype.itemsize == 1:  # a quantised weight, whatever its own name
        spellings.append(r"(weight_)?scales?(_inv)?")
    pattern = re.compile(f"{layer}({'|'.join(spellings)})", re.IGNORECASE)
    return replace(stored, scales=tuple(other for other in names if other != name and pattern.fullmatch(other)))
