"""Dense Matrix Market files, plain or compressed, through SciPy."""

import bz2
import gzip
import re
import zlib
from contextlib import suppress
from io import BufferedIOBase, BytesIO
from pathlib import Path

import numpy as np

from distgemm.errors import UnsupportedError
from distgemm.outofcore.files.arrays import Array, FileArray, checked_shape, described, reading, sliced
from distgemm.outofcore.files.interface import Format, library

_BANNER = b"%%matrixmarket"
_EXPECTED = "a whole Matrix Market file"
_TYPES = {"complex": np.complex128, "integer": np.int64, "unsigned-integer": np.uint64}
_WHOLE = rb"[-+]?\d+"
_REAL = rb"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf(?:inity)?|nan)"


def _text(path: Path) -> BufferedIOBase:
    with path.open("rb") as file:
        head = file.read(3)
    return gzip.open(path) if head[:2] == b"\x1f\x8b" else bz2.open(path) if head == b"BZh" else path.open("rb")


def _recognises(path: Path, head: bytes) -> bool:
    with suppress(OSError, EOFError, zlib.error), _text(path) as text:
        return text.read(len(_BANNER)).lower() == _BANNER
    return False


def _header(text: BufferedIOBase) -> bytes:
    """The lines up to the one with the extents."""
    lines = []
    for line in text:
        lines.append(line)
        if line.strip()[:1] not in (b"", b"%"):
            break
    return b"".join(lines)


def _check_entries(path: Path, field: str, due: int) -> None:
    """SciPy takes 1,5 and 1.0D+02 for 1, and fills up a symmetric matrix that is cut short with zeros."""
    entry = _WHOLE if "integer" in field else rb"[ \t]+".join([_REAL] * (1 + (field == "complex")))
    is_entry, count = re.compile(entry, re.IGNORECASE).fullmatch, 0
    with _text(path) as text:
        _header(text)
        for line in filter(None, map(bytes.strip, text)):
            count += 1
            if not is_entry(line):
                raise ValueError(f"entry {count} is {line.decode('latin-1')!r:.60}, which is not one {field} number")
    if count != due:
        raise ValueError(f"it has {count} entries, but its header promises {due}")


def _open(path: Path, name: str | None) -> FileArray:
    io = library("scipy.io", "scipy", path)
    with reading(path, _EXPECTED), _text(path) as text:
        rows, columns, _, layout, field, symmetry = io.mminfo(BytesIO(_header(text)))
    if layout != "array":
        raise UnsupportedError(
            f"{path} is a sparse Matrix Market file, and distgemm multiplies dense arrays; convert it with "
            "numpy.save(new, scipy.io.mmread(old).toarray())"
        )
    dtype = np.dtype(_TYPES.get(field, np.float64))
    shape = checked_shape((int(rows), int(columns)), dtype.itemsize, path)
    triangle = rows * (rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2

    def load() -> Array:
        with reading(path, _EXPECTED), _text(path) as text:
            if symmetry != "general" and rows != columns:
                raise ValueError(f"it is {symmetry}, but not square")
            _check_entries(path, field, rows * columns if symmetry == "general" else triangle)
            return np.asarray(io.mmread(text))

    array = sliced(path, shape, dtype, False, load, loaded_bytes=rows * columns * dtype.itemsize)
    return described(array, "Matrix Market")


FORMAT = Format("Matrix Market", _recognises, _open, has_names=False)
