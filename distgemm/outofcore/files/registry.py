"""The list of formats, and the way from a name such as `file.h5:group/name` to a reader or writer."""

import os
import re
import stat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.outofcore.files import hdf5, matlab, matrix_market, netcdf3, npy, raw, safetensors, unsupported
from distgemm.outofcore.files.arrays import Contiguous, FileArray, described, listing, reading
from distgemm.outofcore.files.decoding import as_complex, complex_type
from distgemm.outofcore.files.interface import HEAD_BYTES, Format
from distgemm.outofcore.files.raw import RawFlags

# The first that recognises a file reads it.
_FORMATS = (
    npy.NPY,
    npy.NPZ,
    safetensors.FORMAT,
    hdf5.FORMAT,
    matlab.FORMAT,
    netcdf3.FORMAT,
    matrix_market.FORMAT,
    *unsupported.FORMATS,
    raw.FORMAT,
)
_BY_EXTENSION = {extension: each for each in _FORMATS for extension in each.extensions}
_DEFAULT_NAME = "D"


class Locator(NamedTuple):
    """A file, and the name of an array in it."""

    path: Path
    name: str | None

    def __str__(self) -> str:
        return str(self.path) if self.name is None else f"{self.path}:{self.name}"

    @property
    def format(self) -> Format | None:
        """The one that the extension stands for."""
        return _BY_EXTENSION.get(self.path.suffix.lower())


def parse_locator(text: str) -> Locator:
    """The file and array that a text names. Both may hold colons; the parting one follows a file or an extension."""
    if not text or "\0" in text:
        raise ArgumentError(f"{text!r} is not the name of a file")
    if not os.path.isfile(text):
        for colon in re.finditer(":", text):
            locator = Locator(Path(os.path.expanduser(text[: colon.start()])), text[colon.end() :] or None)
            is_folder = os.path.isdir(locator.path)
            if _recognised(locator.path) if is_folder else os.path.isfile(locator.path) or locator.format:
                return locator
    if text.endswith("/") and not os.path.isdir(text):  # Path would drop the slash, and name a file
        raise ArgumentError(f"{text!r} is not the name of a file; leave out the last slash")
    return Locator(Path(os.path.expanduser(text)), None)


def _recognised(path: Path) -> Format | None:
    """The format that a file's contents show."""
    with reading(path, "readable"):
        mode, head = path.stat().st_mode, b""
        if stat.S_ISREG(mode):
            with path.open("rb") as file:
                head = file.read(HEAD_BYTES)
        elif not stat.S_ISDIR(mode):  # opening a pipe would wait for ever
            return None
        return next((each for each in _FORMATS if each.recognises(path, head)), None)


def _check_nameless(locator: Locator, kind: Format) -> None:
    if locator.name is not None and not kind.has_names:
        raise ArgumentError(f"{locator}: a {kind.name} file holds one array, without a name; leave out :{locator.name}")


def open_array(locator: Locator, flags: RawFlags | None = None) -> FileArray:
    """The array as its writer meant it, from the headers alone. `flags` is None if the user cannot describe it."""
    path, found = locator.path, _recognised(locator.path)
    if not path.is_file() and not found:
        raise ArgumentError(f"cannot read {path}: it is not a regular file")
    kind = found or locator.format or raw.FORMAT
    if flags and (kind is raw.FORMAT or flags.is_raw):
        if locator.format not in (None, raw.FORMAT) or path.is_dir():
            raise ArgumentError(f"{path} states its own shape and type; leave out {flags}, which are for raw files")
        _check_nameless(locator, raw.FORMAT)
        return raw.open_raw(path, flags, found and found.name)
    _check_nameless(locator, kind)
    stored = kind.open(path, locator.name)
    return _paired(stored, locator, kind, flags) if flags else stored


def _paired(stored: FileArray, locator: Locator, kind: Format, flags: RawFlags) -> FileArray:
    """The array, as complex if the flags say so: only the user can tell what an unmarked last axis of 2 holds."""
    if flags.dtype is not None:
        stored = stored if stored.dtype.kind == "c" else as_complex(stored, locator)
        if flags.dtype.name != stored.dtype.name:
            raise ArgumentError(f"{locator} holds {stored.dtype.name}; give that as {flags.prefix}dtype")
    elif not kind.has_complex and stored.dtype.name in ("float32", "float64") and stored.shape[2:][-1:] == (2,):
        return described(
            stored,
            note=f"{locator} is read as real, with the shape {stored.shape}; if its last axis holds real and imaginary "
            f"parts, {flags.prefix}dtype {complex_type(stored.dtype, locator)} reads it as complex",
        )
    return stored


class Destination(NamedTuple):
    """Where a result goes."""

    locator: Locator  # with a name if the format has names
    is_fortran: bool
    keeps_old: bool  # whether a file of that name holds other things, which have to be carried over

    def create(self, array: Contiguous) -> int:
        """Writes all but the elements into an empty file, and returns where those begin."""
        (path, name), kind = self.locator, self.locator.format
        assert kind and kind.writer
        return kind.writer.create(array, name or "", path if self.keeps_old else None)


def destination_for(locator: Locator, dtype: np.dtype[Any], is_fortran: bool) -> Destination:
    path, kind = locator.path, locator.format
    if not (kind and kind.writer):
        extensions = ", ".join(extension for extension, each in _BY_EXTENSION.items() if each.writer)
        raise UnsupportedError(
            f"cannot write {locator}: the extension tells the format, and must be one of {extensions}"
        )
    _check_nameless(locator, kind)
    exists = os.path.exists(path)
    if exists and not (path.is_file() and os.access(path, os.W_OK)):
        raise ArgumentError(f"cannot write {path}: it is {'read-only' if path.is_file() else 'not a regular file'}")
    if not kind.has_names:
        return Destination(locator, is_fortran, False)
    if is_fortran:
        raise UnsupportedError(f"{path} can only be row-major; leave out --out-order, or write .npy or raw")
    kind.writer.check(path, dtype)

    try:
        names = kind.writer.names_in(path) if exists else None
        found = _recognised(path) if exists and names is None else None
        if found and found.has_names and found not in unsupported.FORMATS:
            raise ArgumentError(f"{path} is a {found.name} file, whatever its extension")
    except ArgumentError as error:
        raise ArgumentError(f"{error}. Arrays in it could be lost, so remove it first, or write elsewhere") from None
    if locator.name is None and names and len(names) > 1:
        raise ArgumentError(f"the output {path} holds {len(names)} arrays, which are kept: {listing(path, names)}")
    name = locator.name or (names[0] if names else _DEFAULT_NAME)
    return Destination(Locator(path, name), False, names is not None)
