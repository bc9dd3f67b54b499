"""Raw binary files, which only the user can describe."""

import re
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.layout.indices import Shape
from distgemm.outofcore.files.arrays import Contiguous, FileArray, check_whole, checked_shape, described, reading
from distgemm.outofcore.files.fortran import Records, records_of
from distgemm.outofcore.files.interface import Format, Writer
from distgemm.problem.elements import element_type

_QUAD = re.compile(r"quad\w*|(f|fp|_*float|binary|real)128|real[*(]?(kind=)?16\)?|(c|complex)256|complex\*32")
_OFFSETS_SHOWN = 8
_ROUND_QUAD = "round it to float64 or complex128 in the program that writes it"


class RawFlags(NamedTuple):
    """What the user's flags say about a file."""

    prefix: str  # of those flags, such as --a-
    shape: Shape | None = None
    dtype: np.dtype[Any] | None = None
    is_fortran: bool | None = None
    offset: int | None = None  # without one, the array is the whole file

    def __str__(self) -> str:
        return f"{self.prefix}shape and {self.prefix}dtype"

    @property
    def is_raw(self) -> bool:
        """A complex type alone does not make a file raw: it pairs up the real numbers of any format."""
        has_layout = any(each is not None for each in (self.shape, self.is_fortran, self.offset))
        return has_layout or (self.dtype is not None and self.dtype.kind != "c")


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
    if _QUAD.fullmatch(name):
        raise UnsupportedError(f"{text!r} is quad precision, which distgemm does not read; {_ROUND_QUAD}")
    if order and re.fullmatch(r"[iu][1248]|f[248]|c8|c16", name):
        dtype = np.dtype(name)
    elif match := re.fullmatch(r"(u?)(?:int|i|(?<=u))(8|16|32|64)", name):
        dtype = np.dtype(f"{match[1]}int{match[2]}")
    else:
        dtype = np.dtype(bool) if name == "bool" else element_type(name).dtype
    return dtype.newbyteorder(">") if order == ">" and dtype.itemsize > 1 else dtype


def _undescribed(path: Path, remedy: str) -> ArgumentError:
    return ArgumentError(f"{path} is in no format that distgemm knows; if it is raw binary, {remedy}")


def open_raw(path: Path, flags: RawFlags, looks_like: str | None) -> FileArray:
    """`looks_like` is the format that the file's contents show, if any."""
    prefix = flags.prefix
    if flags == RawFlags(prefix):
        raise _undescribed(path, f"describe it with {flags}")
    if flags.shape is None or flags.dtype is None:
        raise ArgumentError(
            f"a raw file needs both {flags}; other formats take neither, nor {prefix}order or {prefix}offset"
        )
    shape = checked_shape(flags.shape, flags.dtype.itemsize, path)
    array = Contiguous(path, shape, flags.dtype, flags.offset or 0, bool(flags.is_fortran))
    with reading(path, "readable"):
        size = path.stat().st_size
        is_whole_file = not array.offset and array.end == size
        # Small integers can pass for marks, so an array of them that fills its file is taken as it is.
        is_settled = not prod(shape) or (is_whole_file and array.dtype.kind in "biu")
        records = None if is_settled else records_of(path, size, array.end - array.offset)
    if records:
        return _from_records(array, records, flags, size)
    if looks_like and not array.offset and not is_whole_file:
        raise ArgumentError(f"{path} is not raw binary, but {looks_like}; leave out {flags}")
    if looks_like:
        array = described(array, note=f"{path} is read as raw binary, but looks like {looks_like}")
    if flags.offset is None and size > array.end:
        per_element = f", which is {size / prod(shape):.4g} for each element" if array.end else ""
        raise ArgumentError(
            f"{path} has {size} bytes{per_element}, but {array.dtype} of shape {shape} takes {array.end}; "
            f"{_size_advice(size, shape, flags)}"
        )
    return _noting_tail(check_whole(array, size, path), array.end, size)


def _size_advice(nbytes: int, shape: Shape, flags: RawFlags) -> str:
    """What to do about bytes that do not fit the array. Where another type would, an offset only hides the mistake."""
    if nbytes in (16 * prod(shape), 32 * prod(shape)):
        return f"check the shape and the type. If it is quad precision, which distgemm does not read, {_ROUND_QUAD}"
    if nbytes in (itemsize * prod(shape) for itemsize in (1, 2, 4, 8)):
        return "check the shape and the type"
    return f"check the shape and the type, or give the array's offset, even if that is 0: {flags.prefix}offset"


def _noting_tail(array: FileArray, end: int, size: int) -> FileArray:
    note = f"the last {size - end} bytes of {array.paths[0]} lie after the array, and are not read"
    return described(array, note=note) if end < size else array


def _chosen(records: Records, array: Contiguous, flags: RawFlags) -> range:
    """The records at the offset that was given, or else the only ones that fit."""
    nbytes = array.end - array.offset
    found = records.holding(nbytes)
    named = None if flags.offset is None else records.at(flags.offset, nbytes)
    # An offset of 0 may only mean that the file has more than the array, and a header may come first.
    if named and (flags.offset or named in found):
        return named
    if len(found) == 1 and not flags.offset:
        return found[0]
    if found:
        offsets = " or ".join(str(records.offset(each.start)) for each in found[:_OFFSETS_SHOWN])
        remedy = f"say where it is: {flags.prefix}offset {offsets}"
    elif (longest := records.longest) % prod(array.shape) == 0:
        remedy = _size_advice(longest, array.shape, flags)
    else:
        remedy = f"check the shape and the type, or give its first element's offset: {flags.prefix}offset"
    raise ArgumentError(
        f"{array.path} has Fortran's sequential records ({records}), and {array.dtype.name} of shape {array.shape} "
        f"takes {nbytes} bytes; {remedy}"
    )


def _from_records(array: Contiguous, records: Records, flags: RawFlags, size: int) -> FileArray:
    """The array in a Fortran file. Its marks are skipped, and tell the byte order."""
    path, prefix = array.path, flags.prefix
    needs_order = flags.is_fortran is None and sum(extent > 1 for extent in array.shape) > 1
    if records.is_big_endian and array.dtype.isnative and array.dtype.itemsize > 1:
        array = described(replace(array, dtype=array.dtype.newbyteorder(">")), "big-endian")
    if not records.has_mark_in(array.offset, array.end):
        # The user has counted the bytes, and the flags keep the meaning that they have for any raw file.
        if needs_order:
            note = f"{path} has Fortran's records, but is read row by row; Fortran's own order is {prefix}order col"
            array = described(array, note=note)
        return array if array.end + records.mark.size == size else _noting_tail(array, array.end, size)

    chosen = _chosen(records, array, flags)
    if needs_order and len(chosen) > 1:
        raise ArgumentError(
            f"{path} holds the array in {len(chosen)} Fortran records; say whether they are columns or rows: "
            f"{prefix}order col or row"
        )
    is_fortran, offset = flags.is_fortran is not False, records.offset(chosen.start)
    stored = described(records.array(chosen, array.shape, array.dtype, is_fortran), array.decoding)
    order = "column by column" if is_fortran else "row by row"
    stored = described(
        stored,
        f"Fortran records from offset {offset}, {order}",
        f"{path} has Fortran's records; the array is read from offset {offset} without their marks, {order}",
    )
    return _noting_tail(stored, records.end(chosen), size)


def _open_without_flags(path: Path, name: str | None) -> FileArray:
    raise _undescribed(path, "give it a header, by saving it as .npy")


FORMAT = Format(
    "raw",
    lambda path, head: False,
    _open_without_flags,
    (".raw", ".bin", ".dat"),
    has_names=False,
    writer=Writer(lambda array, name, old: 0),
)
