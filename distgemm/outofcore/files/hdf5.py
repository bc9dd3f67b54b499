"""HDF5 files. h5py finds and makes datasets; the ranks map and write contiguous ones directly."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from itertools import islice
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.layout.indices import Shape
from distgemm.layout.view import boxes
from distgemm.outofcore.files import hdf5_conventions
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
    run_length,
    slices,
)
from distgemm.outofcore.files.decoding import complex_type, converted, joined, with_scales
from distgemm.outofcore.files.interface import Format, Writer, library
from distgemm.problem.elements import BFLOAT16, FP8

_EXPECTED = "a whole HDF5 file"
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_LEAST_USER_BLOCK = 512
_COMPLEX_FIELDS = (("r", "i"), ("re", "im"), ("real", "imag"), ("real", "imaginary"))
_ALIGNMENT = 64


def h5py_for(path: Path) -> Any:
    h5py = library("h5py", "hdf5", path)
    with suppress(ImportError):
        import_module("hdf5plugin")  # which registers Blosc, Zstandard and other filters
    return h5py


def _opened(h5py: Any, path: Path, **access: Any) -> Any:
    """A file for reading. HDF5's lock keeps it from being read while it is written, so it stays wherever locks work."""
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            pass  # HDF5 reports the writer
        except OSError:  # as on Cray's DVS, or on NFS without its lock service
            access["locking"] = False
    return h5py.File(path, "r", **access)


def _recognises(path: Path, head: bytes) -> bool:
    """The signature comes first, or after a user block, whose size is a power of two."""
    if len(head) <= _LEAST_USER_BLOCK or head.startswith(_SIGNATURE):
        return head.startswith(_SIGNATURE)
    powers = range((path.stat().st_size // _LEAST_USER_BLOCK).bit_length())
    with path.open("rb") as file:
        return any(os.pread(file.fileno(), 8, _LEAST_USER_BLOCK << power) == _SIGNATURE for power in powers)


def _bfloat16(h5py: Any) -> Any:
    """As a float that HDF5 itself can convert: the upper half of a float32."""
    type_ = h5py.h5t.IEEE_F32LE.copy()
    type_.set_fields(15, 7, 8, 0, 7)
    type_.set_precision(16)
    type_.set_size(2)
    return type_


def _datasets(h5py: Any, file: Any) -> list[str]:
    names: list[str] = []
    file.visititems(lambda name, item: names.append(os.fsdecode(name)) if isinstance(item, h5py.Dataset) else None)
    return names


def names_in(path: Path) -> list[str] | None:
    """None if the file does not even begin as HDF5."""
    h5py = h5py_for(path)
    with reading(path, _EXPECTED):
        if not h5py.is_hdf5(path):
            return None
        with _opened(h5py, path) as file:
            if program := hdf5_conventions.column_major_writer(file):
                raise UnsupportedError(
                    f"cannot write into {path}: it is a file of {program}'s, which would read the result transposed or "
                    "not at all; write to a new file"
                )
            return _datasets(h5py, file)


def _from_compound(stored: FileArray, label: str) -> FileArray:
    """A compound of a real and an imaginary part as complex, and any other array as it is."""
    compound, names = stored.dtype, stored.dtype.names
    if not names or tuple(name.lower() for name in names) not in _COMPLEX_FIELDS:
        return stored
    part = compound[0]
    dtype = complex_type(np.result_type(part, compound[1]), label)
    is_packed = compound == np.dtype([(name, part) for name in names])
    if isinstance(stored, Contiguous) and is_packed and part.kind == "f" and compound.itemsize == dtype.itemsize:
        return replace(stored, dtype=dtype.newbyteorder(part.byteorder))
    return converted(stored, dtype, lambda _, values: joined(values[names[0]], values[names[1]], dtype))


def _dtype(h5py: Any, dataset: Any, label: str) -> np.dtype[Any]:
    type_ = dataset.id.get_type()
    is_compound = isinstance(type_, h5py.h5t.TypeCompoundID)
    for part in map(type_.get_member_type, range(type_.get_nmembers())) if is_compound else [type_]:
        if isinstance(part, h5py.h5t.TypeFloatID) and part.get_fields()[4] > np.finfo(np.longdouble).nmant + 1:
            raise UnsupportedError(
                f"{label} holds numbers in quad precision, which distgemm does not multiply; round them to float64 "
                "or complex128 in the program that writes them"
            )
    dtype: np.dtype[Any] = BFLOAT16.dtype if type_ == _bfloat16(h5py) else dataset.dtype
    return dtype


def _other_files(h5py: Any, dataset: Any, label: str, seen: set[tuple[Path, str]]) -> set[Path]:
    """Where a virtual or external dataset's elements lie. For a missing source HDF5 would make up values."""
    own, found, unplaced = Path(dataset.file.filename), set(), dataset.size * dataset.id.get_type().get_size()

    def note(path: Path) -> Path:
        if not path.is_file():
            raise ArgumentError(f"{label} takes elements from {path}, which is missing")
        found.add(path)
        return path

    for name, offset, size in dataset.external or ():
        needed = min(size, unplaced)
        if note(Path(name)).stat().st_size < offset + needed and needed:
            raise ArgumentError(
                f"{label} takes {needed} bytes from {name} at offset {offset}, but that file is shorter"
            )
        unplaced -= needed
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        places = [own] if source.file_name == "." else [own.parent / source.file_name, Path(source.file_name)]
        path = note(next(filter(Path.is_file, places), places[0]))
        if (key := (path.resolve(), source.dset_name)) not in seen:
            seen.add(key)
            with _opened(h5py, path) as file:
                if not isinstance(inner := file.get(source.dset_name), h5py.Dataset):
                    raise ArgumentError(f"{label} takes elements from {path}:{source.dset_name}, which is missing")
                found |= _other_files(h5py, inner, label, seen)
    return found


def _block_shape(shape: Shape, chunk: Shape) -> Shape:
    """Whole chunks, so that each is decoded once."""
    block = [max(1, min(step, extent)) for step, extent in zip(chunk, shape)]
    if shape[-1] == 2:  # which may be the parts of complex numbers
        block[-1] = 2
    for axis in reversed(range(len(shape))):
        block[axis] = max(1, min(shape[axis], block[axis] * max(1, BLOCK_ELEMENTS // prod(block))))
    return tuple(block)


def open_hdf5(path: Path, name: str | None) -> FileArray:
    h5py = h5py_for(path)
    with reading(path, _EXPECTED), _opened(h5py, path) as file:
        if name is None or hdf5_conventions.dataset_of(h5py, file, name, f"{path}:{name}") is None:
            name = chosen_name(path, name, hdf5_conventions.variables(h5py, file))
        label, folder = f"{path}:{name}", name[: name.rstrip("/").rfind("/") + 1]
        dataset = hdf5_conventions.dataset_of(h5py, file, name, label)
        if dataset is None:
            raise UnsupportedError(f"{label} is not an array of numbers; save one, or name one inside it")
        stored = hdf5_conventions.as_meant(_from_compound(_as_stored(h5py, dataset, label), label), dataset, label)
        return with_scales(stored, name, (folder + os.fsdecode(other) for other in file[folder or "/"]))


def _as_stored(h5py: Any, dataset: Any, label: str) -> FileArray:
    """The dataset's elements, with no regard to its attributes."""
    holder, name = Path(dataset.file.filename), dataset.name  # a link may lead to another file
    dtype, is_scalar = _dtype(h5py, dataset, label), dataset.shape == ()
    shape = checked_shape(dataset.shape, dtype.itemsize, label)
    # h5py gives a float of any design the dtype of the nearest one that NumPy has, and converts as it reads.
    is_as_numpy_has_it = dtype == BFLOAT16.dtype or dataset.id.get_type() == h5py.h5t.py_create(dtype)
    is_contiguous = dataset.id.get_create_plist().get_layout() == h5py.h5d.CONTIGUOUS and not dataset.external
    if is_as_numpy_has_it and is_contiguous and dataset.id.get_storage_size() == prod(shape) * dtype.itemsize > 0:
        return check_whole(Contiguous(holder, shape, dtype, dataset.id.get_offset()), holder.stat().st_size, label)
    chunk = dataset.chunks or (1,) * len(shape)
    paths, block = (holder, *sorted(_other_files(h5py, dataset, label, set()) - {holder})), _block_shape(shape, chunk)

    def decode(rank: int, ranks: int) -> Iterator[Block]:
        expected = "readable (damaged, or compressed by a filter that needs hdf5plugin)"
        # No chunk is read twice, so none is cached.
        with reading(label, expected), _opened(h5py, holder, rdcc_nbytes=0) as file:
            dataset = file[name]
            for starts, extents in islice(boxes(shape, block), rank, None, ranks):
                values = np.reshape(dataset[() if is_scalar else slices(starts, extents)], extents)
                yield starts, values.astype(dtype, copy=False)

    is_fortran = run_length(shape, block, True) > run_length(shape, block, False)
    # HDF5 holds a chunk as stored and as decoded, beside the block.
    return Encoded(paths, shape, dtype, is_fortran, decode, (2 * prod(chunk) + prod(block)) * dtype.itemsize)


def _free_name(h5py: Any, file: Any, name: str) -> tuple[Any, str]:
    """The group for a new dataset, and its name in there. An older dataset gives way."""
    group, (*folders, last) = file, [step for step in name.split("/") if step] or ["/"]
    for folder in folders:
        if isinstance(group.get(folder, getlink=True), h5py.ExternalLink | h5py.SoftLink):
            raise ValueError(f"{folder} is a link; give the name that it stands for")
        group = group.require_group(folder)
    if isinstance(group.get(last), h5py.Group):
        raise ValueError("it is a group")
    if isinstance(old := group.get(last), h5py.Dataset) and hdf5_conventions.is_netcdf(old):
        raise ValueError("it is a NetCDF variable, and the result would lack its dimensions; choose a new name")
    if group.get(last, getlink=True):
        del group[last]
    return group, last


def create_hdf5(array: Contiguous, name: str, old: Path | None) -> int:
    """Adds a contiguous dataset to a copy of `old`, and returns where the elements begin."""
    h5py = h5py_for(array.path)
    if old:
        shutil.copyfile(old, array.path)
    type_ = _bfloat16(h5py) if array.dtype.name == BFLOAT16.name else array.dtype
    if any(array.dtype.name == each.name for each in FP8):
        type_ = np.dtype("V1")
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    # The job holds its own lock on this file.
    access = {"locking": False, "alignment_threshold": 1, "alignment_interval": _ALIGNMENT}
    try:
        with h5py.File(array.path, "r+" if old else "w", **access) as file:
            group, last = _free_name(h5py, file, name)
            dataset = group.create_dataset(last, array.shape, type_, dcpl=settings, fill_time="never")
            return int(dataset.id.get_offset() or 0)
    except (ValueError, TypeError, KeyError) as error:
        raise ArgumentError(f"cannot make a dataset named {name!r}: {error}") from None
    except RuntimeError as error:  # as h5py reports a failure to extend the file
        raise OSError(str(error)) from None


FORMAT = Format(
    "HDF5",
    _recognises,
    open_hdf5,
    (".h5", ".hdf5", ".hdf", ".he5"),
    has_complex=False,
    writer=Writer(create_hdf5, lambda path, dtype: h5py_for(path), names_in),
)
