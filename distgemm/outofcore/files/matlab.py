"""MATLAB's files up to version 7, through SciPy. Version 7.3 is HDF5."""

import struct
import zlib
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from distgemm.errors import UnsupportedError
from distgemm.outofcore.files.arrays import Array, FileArray, checked_shape, chosen_name, described, reading, sliced
from distgemm.outofcore.files.decoding import complex_type, noting_pages
from distgemm.outofcore.files.interface import HEAD_BYTES, Format, library

_EXPECTED = "a whole MATLAB file"
_CLASSES = {
    "double": "float64",
    "single": "float32",
    "logical": "bool",
    **{f"{kind}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_BYTE_ORDERS = {b"\0\1IM": "<", b"\1\0MI": ">"}  # the version and the mark that end the header
_HEADER_BYTES = 128
_COMPRESSED, _SPARSE, _COMPLEX = 15, 5, 0x800


def dtype_of(kind: str, label: str) -> np.dtype[Any]:
    """The type of a numeric class. Any other class is refused."""
    if kind not in _CLASSES:
        remedy = "save full(x)" if kind == "sparse" else "save its numbers as a variable of their own"
        raise UnsupportedError(f"{label} is a MATLAB {kind:.40} array, and not a full numeric one; {remedy}")
    return np.dtype(_CLASSES[kind])


def _byte_order(head: bytes) -> str | None:
    return _BYTE_ORDERS.get(head[_HEADER_BYTES - 4 : _HEADER_BYTES])


def _recognises(path: Path, head: bytes) -> bool:
    """Version 4 has no signature. It begins with a type code below 5,000, in either byte order."""
    is_version_4 = path.suffix.lower() == ".mat" and b"\0\0" in (head[:2], head[2:4])
    return is_version_4 or _byte_order(head) is not None


def _flags(path: Path, index: int) -> int | None:
    """The array flags of a variable, or None in version 4. SciPy shows them only by reading all the elements."""
    with path.open("rb") as file:
        order = _byte_order(file.read(_HEADER_BYTES))
        if order is None:
            return None
        for _ in range(index):
            file.seek(struct.unpack(f"{order}4xI", file.read(8))[0], 1)
        element = file.read(HEAD_BYTES)
    if struct.unpack_from(f"{order}I", element)[0] == _COMPRESSED:
        element = zlib.decompressobj().decompress(element[8:], 20)
    return int(struct.unpack_from(f"{order}16xI", element)[0])


def _open(path: Path, name: str | None) -> FileArray:
    io = library("scipy.io", "scipy", path)
    with reading(path, _EXPECTED), path.open("rb") as file:
        entries = {each: (index, shape, kind) for index, (each, shape, kind) in enumerate(io.whosmat(file))}
    name = chosen_name(path, name, [each for each in entries if each != "__function_workspace__"])
    (index, shape, kind), label = entries[name], f"{path}:{name}"

    def load() -> Array:
        # MATLAB stores whole numbers in a narrower type than their class. mat_dtype would undo that, but it also
        # drops imaginary parts.
        with reading(label, _EXPECTED), path.open("rb") as file:
            return np.asarray(io.loadmat(file, variable_names=[name])[name])

    with reading(path, _EXPECTED):
        flags = _flags(path, index)
    dtype = dtype_of("sparse" if flags is not None and flags & 0xFF == _SPARSE else kind, label)
    if np.iscomplexobj(load()) if flags is None else flags & _COMPLEX:
        dtype = complex_type(dtype, label)
    shape = checked_shape([int(extent) for extent in shape], dtype.itemsize, label)
    array = sliced(path, shape, dtype, True, load, loaded_bytes=2 * prod(shape) * dtype.itemsize)
    return noting_pages(described(array, "MATLAB"), label)


FORMAT = Format("MATLAB", _recognises, _open)
