"""NumPy's .npy files, and .npz archives of them. Nothing is ever unpickled."""

import io
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.layout.view import blocks
from distgemm.outofcore.files.arrays import (
    BLOCK_ELEMENTS,
    Block,
    Contiguous,
    Encoded,
    FileArray,
    check_whole,
    checked_shape,
    chosen_name,
    reading,
)
from distgemm.outofcore.files.decoding import with_scales
from distgemm.outofcore.files.interface import Format, Writer, starts_with

_HEADER_BYTES = 16384  # more than NumPy accepts
_MOST_DEFLATION = 1032
_ALWAYS_DECODED = 4 << 20  # a small member goes through zipfile, which checks its CRC
_SPARSE_INDICES = {"indptr", "row", "coords", "offsets"}
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of a member's name and of its extra field


def _parse(file: IO[bytes], path: Path, size: int, label: object) -> Contiguous:
    # NumPy writes float8_e5m2 with a code that it cannot read back.
    head = io.BytesIO(file.read(_HEADER_BYTES).replace(b"'<f1'", b"'|V1'", 1))
    version = npy.read_magic(head)
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"its version is {version[0]}.{version[1]}, and those known are 1.0, 2.0 and 3.0")
    # Version 3 differs from 2 only in how the names of fields are encoded, and fields are refused.
    shape, is_fortran, dtype = (npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0)(head)
    if head.getvalue()[head.tell() - 1] == ord("\r"):
        raise ValueError("it was copied as text, which has changed its bytes; copy it again in binary mode")
    if dtype.hasobject:
        raise ArgumentError(f"{label} holds Python objects, which are never unpickled; save an array of numbers")
    return check_whole(
        Contiguous(path, checked_shape(shape, dtype.itemsize, label), dtype, head.tell(), is_fortran), size, label
    )


def open_npy(path: Path, name: str | None = None) -> Contiguous:
    with reading(path, "a whole .npy file, as numpy.save writes it"), path.open("rb") as file:
        return _parse(file, path, path.stat().st_size, path)


def _is_npz(path: Path, head: bytes) -> bool:
    """A damaged archive counts as one, so that the error says what is wrong with it."""
    if not head.startswith(b"PK\3\4"):
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(".npy") for name in archive.namelist())
    except zipfile.BadZipFile:
        return True


def open_npz(path: Path, name: str | None) -> FileArray:
    expected = "a whole .npz file, as numpy.savez writes it"
    with reading(path, expected), zipfile.ZipFile(path) as archive:
        members = {each.filename[:-4]: each for each in archive.infolist() if each.filename.endswith(".npy")}
        if members.keys() >= {"format", "shape", "data"} and members.keys() & _SPARSE_INDICES:
            raise UnsupportedError(
                f"{path} is a sparse matrix of SciPy's, and distgemm multiplies dense arrays; convert it with "
                "numpy.save(new, scipy.sparse.load_npz(old).toarray())"
            )
        name = chosen_name(path, name if name is None or name in members else name.removesuffix(".npy"), list(members))
        member, label = members[name], f"{path}:{name}"
        most = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _MOST_DEFLATION}.get(member.compress_type)
        if most and member.file_size > most * min(member.compress_size, path.stat().st_size):
            raise ArgumentError(f"{label} is cut short: the archive is too small for its {member.file_size} bytes")
        with archive.open(member) as stream:
            array = _parse(stream, path, member.file_size, label)
        if member.compress_type == zipfile.ZIP_STORED and member.file_size > _ALWAYS_DECODED:
            with path.open("rb") as file:
                file.seek(member.header_offset)
                skipped = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
                array = replace(array, offset=file.tell() + skipped + array.offset)
            return with_scales(check_whole(array, path.stat().st_size, path), name, members)

    def decode(rank: int, ranks: int) -> Iterator[Block]:
        """A compressed stream can only be read from its start, so one rank reads it all."""
        step = -1 if array.is_fortran else 1
        if rank:
            return
        with reading(path, expected), zipfile.ZipFile(path) as archive, archive.open(member) as stream:
            stream.read(array.offset)
            for starts, shape in blocks(array.shape[::step], BLOCK_ELEMENTS):
                values = np.frombuffer(stream.read(prod(shape) * array.dtype.itemsize), array.dtype)
                yield starts[::step], values.reshape(shape[::step], order="F" if array.is_fortran else "C")

    return with_scales(Encoded((path,), array.shape, array.dtype, array.is_fortran, decode), name, members)


def create_npy(array: Contiguous, name: str, old: Path | None) -> int:
    """Writes the header, and returns where the elements begin."""
    # NumPy has no code for the types of ml_dtypes, so their bits are stored as plain bytes.
    description = array.dtype.str if array.dtype.isbuiltin == 1 else f"|V{array.dtype.itemsize}"
    with array.path.open("r+b") as file:
        npy.write_array_header_1_0(
            file, {"descr": description, "fortran_order": array.is_fortran, "shape": array.shape}
        )
        return file.tell()


NPY = Format("npy", starts_with(b"\x93NUMPY"), open_npy, (".npy",), has_names=False, writer=Writer(create_npy))
NPZ = Format("npz", _is_npz, open_npz, (".npz",))
