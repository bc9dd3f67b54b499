"""HDF5 files. h5py finds and makes datasets; the ranks map and write contiguous ones directly."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.files.stored import (
    BLOCK_ELEMENTS,
    Block,
    Encoded,
    Plain,
    Stored,
    check_whole,
    checked_shape,
    chosen_name,
    reading,
    run_length,
    slices,
)
from distgemm.model.elements import BFLOAT16, FP8
from distgemm.model.indices import Shape
from distgemm.model.view import boxes

_EXPECTED = "a whole HDF5 file"
_COMPLEX_FIELDS = (("r", "i"), ("re", "im"), ("real", "imag"), ("real", "imaginary"))
_ALIGNMENT = 64


def h5py_for(path: Path) -> Any:
    try:
        import h5py
    except ImportError as error:
        raise UnsupportedError(
            f"{path} needs h5py, which cannot be imported ({error}); install it, or distgemm's extra `hdf5`"
        ) from None
    with suppress(ImportError):
        import_module("hdf5plugin")  # which registers Blosc, Zstandard and other filters
    return h5py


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
        with h5py.File(path, "r") as file:
            return _datasets(h5py, file)


def _as_complex(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """The complex type that has the bytes of a compound of two floats."""
    if not dtype.names or tuple(name.lower() for name in dtype.names) not in _COMPLEX_FIELDS:
        return None
    part = dtype[0]
    if part.kind != "f" or part.itemsize not in (4, 8) or dtype != np.dtype([(name, part) for name in dtype.names]):
        return None
    return np.dtype(f"{part.byteorder}c{dtype.itemsize}")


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
            with h5py.File(path, "r") as file:
                if not isinstance(inner := file.get(source.dset_name), h5py.Dataset):
                    raise ArgumentError(f"{label} takes elements from {path}:{source.dset_name}, which is missing")
                found |= _other_files(h5py, inner, label, seen)
    return found


def _block_shape(shape: Shape, chunk: Shape) -> Shape:
    """Whole chunks, so that each is decoded once."""
    block = [max(1, min(step, extent)) for step, extent in zip(chunk, shape)]
    for axis in reversed(range(len(shape))):
        block[axis] = max(1, min(shape[axis], block[axis] * max(1, BLOCK_ELEMENTS // prod(block))))
    return tuple(block)


def open_hdf5(path: Path, name: str | None) -> Stored:
    h5py = h5py_for(path)
    with reading(path, _EXPECTED), h5py.File(path, "r") as file:
        if name is None or not isinstance(file.get(name), h5py.Dataset):
            name = chosen_name(path, name, _datasets(h5py, file))
        dataset, label = file[name], f"{path}:{name}"
        holder, stored_type = Path(dataset.file.filename), dataset.id.get_type()  # a link may lead to another file
        is_bfloat16, is_scalar = stored_type == _bfloat16(h5py), dataset.shape == ()
        dtype = BFLOAT16.dtype if is_bfloat16 else _as_complex(dataset.dtype) or dataset.dtype
        shape = checked_shape(dataset.shape, dtype.itemsize, label)
        # h5py gives a float of any design the dtype of the nearest one that NumPy has, and converts as it reads.
        is_as_numpy_has_it = is_bfloat16 or stored_type == h5py.h5t.py_create(dataset.dtype)
        is_contiguous = dataset.id.get_create_plist().get_layout() == h5py.h5d.CONTIGUOUS and not dataset.external
        if is_as_numpy_has_it and is_contiguous and dataset.id.get_storage_size() == prod(shape) * dtype.itemsize > 0:
            return check_whole(Plain(holder, shape, dtype, dataset.id.get_offset()), holder.stat().st_size, label)
        chunk = dataset.chunks or (1,) * len(shape)
        paths, block = (
            (holder, *sorted(_other_files(h5py, dataset, label, set()) - {holder})),
            _block_shape(shape, chunk),
        )

    def decode(rank: int, ranks: int) -> Iterator[Block]:
        expected = "readable (damaged, or compressed by a filter that needs hdf5plugin)"
        # No chunk is read twice, so none is cached.
        with reading(label, expected), h5py.File(path, "r", rdcc_nbytes=0) as file:
            dataset = file[name]
            for number, (starts, extents) in enumerate(boxes(shape, block)):
                if number % ranks == rank:
                    values = np.reshape(dataset[() if is_scalar else slices(starts, extents)], extents)
                    yield starts, values.view(dtype) if values.dtype.names else values.astype(dtype, copy=False)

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
    if group.get(last, getlink=True):
        del group[last]
    return group, last


def create_hdf5(array: Plain, name: str, old: Path | None) -> int:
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
