"""NumPy's .npy files, of which each rank reads and writes only its own part."""

import io
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from distgemm.errors import ArgumentError, DistGemmError
from distgemm.model.indices import Region, Shape, lengths
from distgemm.model.view import View, merge_axes
from distgemm.runtime.team import Team

_HEADER_BYTES = 16384  # more than NumPy accepts
_WRITE_BYTES = 1 << 30  # Linux writes less than 2 GiB in one call


def open_npy(path: Path) -> NDArray[Any]:
    """The file as a read-only memory map, so that nothing is read before it is used."""
    try:
        with path.open("rb") as file:
            # NumPy writes float8_e5m2 with a code that it cannot read back.
            head = io.BytesIO(file.read(_HEADER_BYTES).replace(b"'<f1'", b"'|V1'", 1))
            version = npy.read_magic(head)
            read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
            shape, is_fortran, dtype = read_header(head)
            offset, size = head.tell(), os.fstat(file.fileno()).st_size
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, TypeError, SyntaxError, TokenError) as error:
        raise ArgumentError(f"{path} is not a whole .npy file ({error}); write it with numpy.save") from None
    if dtype.hasobject or dtype.fields or dtype.subdtype or min(shape, default=0) < 0:
        raise ArgumentError(f"{path} holds {dtype} of shape {shape}, not plain numbers")
    if (due := offset + prod(shape) * dtype.itemsize) > size:
        raise ArgumentError(f"{path} is cut short: it has {size} bytes, but {dtype} of shape {shape} needs {due}")
    if not prod(shape) * dtype.itemsize:
        return np.empty(shape, dtype)
    return np.memmap(path, dtype, "r", offset, shape, "F" if is_fortran else "C")


class NpyWriter:
    """Writes parts of an array at their places in a file that `create_npy` has made."""

    def __init__(self, path: Path, shape: Shape, offset: int) -> None:
        self._path, self._shape, self._offset = path, shape, offset

    def write(self, part: NDArray[Any], region: Region) -> None:
        """Plain writes, unlike a shared map, are safe when ranks on other nodes write to the same page."""
        if not part.size:
            return
        window = View.dense(self._shape).window([indices.first for indices in region], lengths(region))
        (view,) = merge_axes([window])
        outer = len(view.shape) - (view.strides[-1] == 1)
        starts = list(view.permute(range(outer)).offsets())
        runs = np.ascontiguousarray(part).reshape(len(starts), -1).view(np.uint8)
        with _failing_clearly(self._path), self._path.open("r+b", buffering=0) as file:
            for start, run in zip(starts, runs):
                file.seek(self._offset + start * part.itemsize)
                while len(run):
                    run = run[file.write(run[:_WRITE_BYTES].data) :]
            os.fsync(file.fileno())


@contextmanager
def _failing_clearly(path: Path, kind: type[DistGemmError] = DistGemmError) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def create_npy(team: Team, path: Path, shape: Shape, dtype: np.dtype[Any]) -> Iterator[NpyWriter]:
    """Collective. The file gets its name only when the block ends well, so an older one stays whole till then."""
    final = Path(os.path.realpath(path))

    def create() -> tuple[Path, int]:
        temporary = final.with_name(f".{final.name[:50]}.{secrets.token_hex(4)}.part")
        # NumPy has no code for the types of ml_dtypes, so their bits are stored as plain bytes.
        description = dtype.str if dtype.isbuiltin == 1 else f"|V{dtype.itemsize}"
        with _failing_clearly(path, ArgumentError):
            if final.exists() and not final.is_file():
                raise ArgumentError(f"cannot write {path}: it is not a regular file")
            file = temporary.open("xb")
        created.append(temporary)
        with _failing_clearly(path), file:
            npy.write_array_header_1_0(file, {"descr": description, "fortran_order": False, "shape": shape})
            file.flush()
            os.posix_fallocate(file.fileno(), 0, file.tell() + prod(shape) * dtype.itemsize)
            return temporary, file.tell()

    def publish() -> None:
        with _failing_clearly(path):
            for temporary in created:
                os.replace(temporary, final)

    created: list[Path] = []  # on rank 0
    try:
        temporary, offset = team.share(lambda: create() if team.rank == 0 else (final, 0), "creating the output")[0]
        yield NpyWriter(temporary, shape, offset)
        team.share(lambda: None, "writing the output")
        team.share(publish, "writing the output")
    finally:
        for temporary in created:
            with suppress(OSError):
                temporary.unlink()
