"""What an HDF5 dataset means to the program that wrote it: MATLAB, Octave, Julia, TRIQS or NetCDF."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.outofcore.files import cf, matlab
from distgemm.outofcore.files.arrays import Contiguous, FileArray, checked_shape, described
from distgemm.outofcore.files.decoding import as_complex, noting_pages, transposed

_USER_BLOCKS = {b"MATLAB ": "MATLAB", b"HDF5-based Julia Data Format": "Julia", b"Julia data file": "Julia"}
_MATLAB, _OCTAVE = "MATLAB_class", "OCTAVE_NEW_FORMAT"
_OCTAVE_EMPTY = "OCTAVE_EMPTY_MATRIX"
_OCTAVE_NUMBERS = re.compile(r"bool|null_matrix|(float |bool |u?int\d+ )?(complex )?(matrix|scalar)")
_MATLAB_INTERNALS = ("#refs#", "#subsystem#")
_NETCDF_RENAMED = "_nc4_non_coord_"  # before the name of a variable that a dimension has too


def _lineage(item: Any) -> Iterator[Any]:
    """The item and the groups above it, nearest first."""
    yield item
    while item.name != "/":
        item = item.parent
        yield item


def _signed_by(file: Any) -> str | None:
    """The program that has named itself in the user block."""
    with open(file.filename, "rb") as stream:
        head = stream.read(min(file.userblock_size, 64))
    return next((program for start, program in _USER_BLOCKS.items() if head.startswith(start)), None)


def column_major_writer(file: Any) -> str | None:
    """The program that would read a new dataset in this file with its axes reversed."""
    marks = {_MATLAB: "MATLAB", _OCTAVE: "Octave"}
    return _signed_by(file) or file.visititems(
        lambda _, item: next((program for mark, program in marks.items() if mark in item.attrs), None)
    )


def is_netcdf(dataset: Any) -> bool:
    """Whether it is a NetCDF variable. Files from before NetCDF 4.4.1 have no mark but their fill values."""
    if dataset.shape and "DIMENSION_LIST" not in dataset.attrs and not dataset.is_scale:
        return False
    fill = cf.default_fill(dataset.dtype)
    return "_NCProperties" in dataset.file.attrs or (fill is not None and bool(dataset.fillvalue == fill))


def variables(h5py: Any, file: Any) -> list[str]:
    """The names under which the writer shows its arrays."""
    names: dict[str, None] = {}

    def visit(path: str | bytes, item: Any) -> None:
        name = os.fsdecode(path)
        if not isinstance(item, h5py.Dataset) or name.partition("/")[0] in _MATLAB_INTERNALS:
            return
        if _OCTAVE in item.parent.attrs or "MATLAB_sparse" in item.parent.attrs:
            names[name.rpartition("/")[0]] = None
        elif not _is_dimension(item) and not any(_OCTAVE in group.attrs for group in _lineage(item)):
            names[name.replace(_NETCDF_RENAMED, "")] = None

    file.visititems(visit)
    return list(names)


def _is_dimension(dataset: Any) -> bool:
    return cf.text_of(dataset.attrs.get("NAME", "")).startswith("This is a netCDF dimension but not")


def dataset_of(h5py: Any, file: Any, name: str, label: str) -> Any:
    """The dataset that holds the variable of this name, or None. What is not an array of numbers is refused."""
    folder, slash, last = name.rpartition("/")
    item = file.get(f"{folder}{slash}{_NETCDF_RENAMED}{last}", file.get(name))
    if item is None:
        return None
    variable = next((each for each in _lineage(item) if _MATLAB in each.attrs or _OCTAVE in each.attrs), None)
    if variable is not None and _MATLAB in variable.attrs:
        kind = "sparse" if "MATLAB_sparse" in variable.attrs else cf.text_of(variable.attrs[_MATLAB])
        if kind != "struct":  # whose fields are listed instead
            matlab.dtype_of(kind, label)
    elif variable is not None:
        kind = cf.text_of(variable["type"][()]) if "type" in variable else "matrix"
        if not _OCTAVE_NUMBERS.fullmatch(kind):
            raise UnsupportedError(
                f"{label} has Octave's type {kind!r}, and is not a full numeric array; save one, as full(x), "
                "double(x) or [x] makes it, or name one inside a struct or a cell"
            )
        item = variable["value"]
    return item if isinstance(item, h5py.Dataset) and not _is_dimension(item) else None


def _check_records(dataset: Any, label: str) -> None:
    """An unlimited dimension is as long as its longest variable, and NetCDF takes the rest of the others as missing."""
    for axis, limit in enumerate(dataset.maxshape):
        for dimension in dataset.dims[axis].values() if limit is None else ():
            users = [dataset.file[user].shape[place] for user, place in dimension.attrs.get("REFERENCE_LIST", ())]
            if (length := max([len(dimension), *users])) > dataset.shape[axis]:
                raise ArgumentError(
                    f"{label} has missing values: only {dataset.shape[axis]} of the {length} records along "
                    f"{dimension.name} were written; fill them in, or save a part that has none"
                )


def _empty(dataset: Any, label: str) -> FileArray:
    """MATLAB and Octave store an empty array's extents in place of its elements."""
    shape = checked_shape(np.ravel(dataset[()]).tolist(), 8, label)
    if all(shape):
        raise ArgumentError(f"{label} is marked as empty, but has the shape {shape}; save it again")
    if _MATLAB in dataset.attrs:
        dtype = matlab.dtype_of(cf.text_of(dataset.attrs[_MATLAB]), label)
    else:
        words = cf.text_of(dataset.parent["type"][()]).split()
        dtype = np.dtype(np.float32 if "float" in words else np.int8 if "int8" in words else np.float64)
        dtype = np.result_type(dtype, np.complex64) if "complex" in words else dtype
    return Contiguous(Path(dataset.file.filename), shape, dtype, decoding="empty")


def as_meant(stored: FileArray, dataset: Any, label: str) -> FileArray:
    """The array that the writer saved, from the dataset as it lies in the file."""
    attributes, program = dataset.attrs, _signed_by(dataset.file)
    if np.any(attributes.get("MATLAB_empty", 0)) or any(
        _OCTAVE_EMPTY in each.attrs for each in (dataset, dataset.parent)
    ):
        return _empty(dataset, label)
    if is_in_netcdf := is_netcdf(dataset):
        _check_records(dataset, label)
    stored = cf.decoded(stored, attributes, label, is_in_netcdf)
    if cf.text_of(attributes.get("__complex__", 0)) not in ("0", "False") and stored.dtype.kind != "c":
        stored = as_complex(stored, label)

    if _MATLAB in attributes or _OCTAVE in dataset.parent.attrs or program == "Julia":
        if dataset.shape == () and program != "Julia":
            return _as_matrix(stored)
        if len(stored.shape) > 1 and max(stored.shape) > 1:
            return noting_pages(described(transposed(stored), "column-major"), label)
    elif program and len(stored.shape) > 1:
        raise ArgumentError(
            f"{label} lies in a file of {program}'s, but has no {_MATLAB}, so the order of its axes is unknown; "
            f"save it from {program}, or in a file of its own"
        )
    return stored


def _as_matrix(scalar: FileArray) -> FileArray:
    """In MATLAB and Octave a scalar is a matrix of 1 × 1."""
    if isinstance(scalar, Contiguous):
        return replace(scalar, shape=(1, 1))
    return replace(
        scalar,
        shape=(1, 1),
        blocks=lambda rank, ranks: (((0, 0), values.reshape(1, 1)) for _, values in scalar.blocks(rank, ranks)),
    )
