"""Raw binary files, which only the user can describe."""

import re
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distgemm.errors import ArgumentError
from distgemm.files.stored import Plain, check_whole, checked_shape, reading
from distgemm.model.elements import element_type
from distgemm.model.indices import Shape


class Raw(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]
    is_fortran: bool
    offset: int | None  # without one, the array is the whole file


def parse_shape(text: str) -> Shape:
    extents = re.split(r"\s*[x×*,]\s*|\s+", text.lower().strip().strip("()[]").strip().removesuffix(","))
    if not all(re.fullmatch(r"[0-9][0-9_]{0,20}", extent) for extent in extents):
        raise ArgumentError(f"{text!r} is not a shape; write it as 300x200 or 8,300,200")
    return tuple(int(extent.replace("_", "")) for extent in extents)


def parse_dtype(text: str) -> np.dtype[Any]:
    """Any name of a type, or of an integer, after an optional byte order. NumPy's codes need the byte order."""
    order, name = (text[0], text[1:]) if text[:1] in ("<", ">") else ("", text)
    name = name.strip().lower()
    if name in ("i8", "u8", "f8", "i4") and not order:
        raise ArgumentError(f"{text!r} may count bits or bytes; write a name such as int8, int64, float64 or e4m3")
    if order and re.fullmatch(r"[iu][1248]|f[248]|c8|c16", name):
        dtype = np.dtype(name)
    elif match := re.fullmatch(r"(u?)(?:int|i|(?<=u))(8|16|32|64)", name):
        dtype = np.dtype(f"{match[1]}int{match[2]}")
    else:
        dtype = np.dtype(bool) if name == "bool" else element_type(name).dtype
    return dtype.newbyteorder(">") if order == ">" and dtype.itemsize > 1 else dtype


def open_raw(path: Path, raw: Raw) -> Plain:
    array = Plain(path, checked_shape(raw.shape, raw.dtype.itemsize, path), raw.dtype, raw.offset or 0, raw.is_fortran)
    with reading(path, "readable"):
        size = path.stat().st_size
    if raw.offset is None and size > array.end:
        per_element = f", which is {size / prod(array.shape):.4g} for each element" if array.end else ""
        raise ArgumentError(
            f"{path} has {size} bytes{per_element}, but {array.dtype} of shape {array.shape} takes {array.end}; "
            "check the shape and the type, or give the array's offset, even if that is 0"
        )
    return check_whole(array, size, path)
