"""From a name such as `file.h5:group/name` to a format's reader or writer."""

import os
import re
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.files import hdf5, npy, safetensors
from distgemm.files.raw import Raw, open_raw
from distgemm.files.stored import Plain, Stored, listing, reading

_BY_EXTENSION = {
    ".npy": "npy",
    ".npz": "npz",
    **dict.fromkeys((".h5", ".hdf5", ".hdf", ".he5"), "hdf5"),
    ".safetensors": "safetensors",
    **dict.fromkeys((".raw", ".bin", ".dat"), "raw"),
}
_BY_SIGNATURE = {b"\x93NUMPY": "npy", b"PK\x03\x04": "npz", b"\x89HDF\r\n\x1a\n": "hdf5"}
_CONTAINERS: dict[str, Callable[[Path, str | None], Stored]] = {
    "npz": npy.open_npz,
    "hdf5": hdf5.open_hdf5,
    "safetensors": safetensors.open_safetensors,
}
_DEFAULT_NAME = "D"


class Address(NamedTuple):
    """A file, and the name of an array in it."""

    path: Path
    name: str | None

    def __str__(self) -> str:
        return str(self.path) if self.name is None else f"{self.path}:{self.name}"

    @property
    def format(self) -> str | None:
        return _BY_EXTENSION.get(self.path.suffix.lower())


def parse_address(text: str) -> Address:
    """Paths and names may both hold colons. The one that parts them follows a file, or a known extension."""
    if not text or "\0" in text:
        raise ArgumentError(f"{text!r} is not the name of a file")
    if not os.path.isfile(text):
        for colon in re.finditer(":", text):
            address = Address(Path(os.path.expanduser(text[: colon.start()])), text[colon.end() :] or None)
            if os.path.isfile(address.path) or (address.format and not os.path.isdir(address.path)):
                return address
    if text.endswith("/") and not os.path.isdir(text):  # Path would drop the slash, and name a file
        raise ArgumentError(f"{text!r} is not the name of a file; leave out the last slash")
    return Address(Path(os.path.expanduser(text)), None)


def _check_nameless(address: Address, kind: str) -> None:
    if address.name is not None and kind not in _CONTAINERS:
        raise ArgumentError(f"{address}: a {kind} file holds one array, without a name; leave out :{address.name}")


def open_array(address: Address, raw: Raw | None = None, raw_flags: str = "the flags") -> Stored:
    """Reads and checks the header alone."""
    path = address.path
    with reading(path, "readable"):
        # Opening a pipe would wait for ever.
        if not stat.S_ISREG(path.stat().st_mode):
            raise ArgumentError(f"cannot read {path}: it is not a regular file")
        with path.open("rb") as file:
            head = file.read(8)
    signed = next((kind for signature, kind in _BY_SIGNATURE.items() if head.startswith(signature)), None)
    if raw and address.format not in (None, "raw"):
        raise ArgumentError(f"{path} states its own shape and type; leave out {raw_flags}, which are for raw files")
    kind = "raw" if raw else signed or address.format or "raw"
    _check_nameless(address, kind)
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](path, address.name)
    if kind == "npy":
        return npy.open_npy(path)
    if raw is None:
        raise ArgumentError(
            f"{path} is not a .npy, .npz, HDF5 or safetensors file; if it is raw binary, describe it with {raw_flags}"
        )
    return open_raw(path, raw)


class Target(NamedTuple):
    """Where a result goes."""

    address: Address  # with a name if the format has names
    is_fortran: bool
    keeps_old: bool  # whether a file of that name holds other things, which have to be carried over

    def create(self, array: Plain) -> int:
        """Writes all but the elements into an empty file, and returns where those begin."""
        path, name = self.address
        if name is None:
            return npy.create_npy(array) if self.address.format == "npy" else 0
        create = hdf5.create_hdf5 if self.address.format == "hdf5" else safetensors.create_safetensors
        return create(array, name, path if self.keeps_old else None)


def target_for(address: Address, dtype: np.dtype[Any], is_fortran: bool) -> Target:
    path, kind = address.path, address.format
    if kind in (None, "npz"):
        extensions = ", ".join(extension for extension, each in _BY_EXTENSION.items() if each != "npz")
        raise UnsupportedError(f"cannot write {path}: the extension tells the format, and must be one of {extensions}")
    assert kind is not None
    _check_nameless(address, kind)
    exists = os.path.exists(path)
    if exists and not (path.is_file() and os.access(path, os.W_OK)):
        raise ArgumentError(f"cannot write {path}: it is {'read-only' if path.is_file() else 'not a regular file'}")
    if kind not in _CONTAINERS:
        return Target(address, is_fortran, False)
    if is_fortran:
        raise UnsupportedError(f"{path} can only be row-major; leave out --out-order, or write .npy or raw")
    if kind == "hdf5":
        hdf5.h5py_for(path)
    else:
        safetensors.type_code(dtype)

    names = None
    try:
        if exists:
            names = (hdf5 if kind == "hdf5" else safetensors).names_in(path)
    except ArgumentError as error:
        raise ArgumentError(f"{error}. Arrays in it could be lost, so remove it first, or write elsewhere") from None
    if address.name is None and names and len(names) > 1:
        raise ArgumentError(f"the output {path} holds {len(names)} arrays, which are kept: {listing(path, names)}")
    name = address.name or (names[0] if names else _DEFAULT_NAME)
    return Target(Address(path, name), False, names is not None)
