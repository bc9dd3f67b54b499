"""The attributes with which the CF conventions pack values and mark missing ones, in NetCDF and in plain HDF5.

The values are those of the netCDF4 library. It is not called, because h5py and SciPy already open these files, and
SciPy's own decoding knows only some of the attributes.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.layout.indices import Shape
from distgemm.outofcore.files.arrays import Array, FileArray, described
from distgemm.outofcore.files.decoding import converted

# What NetCDF leaves in elements that were never written. Bytes need all their values, and have none.
_DEFAULT_FILL = {
    "int16": -32767,
    "uint16": 65535,
    "int32": -(2**31) + 1,
    "uint32": 2**32 - 1,
    "int64": -(2**63) + 2,
    "uint64": 2**64 - 2,
    "float32": 15 * 2.0**119,
    "float64": 15 * 2.0**119,
}
_Test = tuple[np.ufunc, Any, str]  # a comparison that finds missing values, its other operand, and the reason


def text_of(attribute: Any) -> str:
    """An attribute that holds one string or number, however it is stored."""
    values = np.ravel(attribute).tolist()
    return "".join(value.decode("latin-1") if isinstance(value, bytes) else str(value) for value in values).strip("\0 ")


def default_fill(dtype: np.dtype[Any]) -> float | None:
    return _DEFAULT_FILL.get(dtype.name)


def _numbers(attributes: Mapping[str, Any], key: str) -> Array:
    values = np.ravel(attributes.get(key, ()))
    return values if values.dtype.kind in "iuf" else np.empty(0)


def _missing(
    attributes: Mapping[str, Any], stored: np.dtype[Any], meant: np.dtype[Any], is_netcdf: bool
) -> list[_Test]:
    """The tests for missing values, which apply before unpacking."""

    def held(key: str, may_round: bool = False) -> list[Any]:
        """An attribute that the stored type cannot hold is not about the stored values."""
        given = _numbers(attributes, key)
        with np.errstate(all="ignore"):
            cast = given.astype(stored)
        is_exact = (cast == given) | (cast.view(meant) == given)
        return list(cast.view(meant)) if may_round or is_exact.all() else []

    tests: list[_Test] = []
    for key in ("_FillValue", "missing_value"):
        tests += [(np.equal, value, f"is its {key}") for value in held(key, may_round=stored.kind == "f")]
    if is_netcdf and "_FillValue" not in attributes and stored == meant and (fill := default_fill(stored)):
        tests.append((np.equal, stored.type(fill), "NetCDF leaves where nothing was written"))
    if len(limits := held("valid_range")) == 2:
        least, most = limits[:1], limits[1:]
    else:
        least, most = held("valid_min"), held("valid_max")
    tests += [(np.less, value, f"is below its valid minimum of {value}") for value in least]
    tests += [(np.greater, value, f"is above its valid maximum of {value}") for value in most]
    return tests


def _packing(attributes: Mapping[str, Any], label: str) -> dict[str, Any]:
    """scale_factor and add_offset, unless together they do nothing."""
    packing = {}
    for key in ("scale_factor", "add_offset"):
        if key in attributes:
            values = _numbers(attributes, key)
            if values.size != 1:
                raise ArgumentError(f"{label} has the {key} {attributes[key]!r:.60}; make that one number")
            packing[key] = values[0]
    return packing if packing.get("scale_factor", 1) != 1 or packing.get("add_offset", 0) != 0 else {}


def decoded(stored: FileArray, attributes: Mapping[str, Any], label: str, is_netcdf: bool) -> FileArray:
    """The values that the attributes describe. A missing one is refused when its block is read."""
    native = meant = stored.dtype.newbyteorder("=")
    if native.kind == "i" and text_of(attributes.get("_Unsigned", "")).lower() == "true":
        meant, stored = np.dtype(f"u{native.itemsize}"), described(stored, "unsigned")
    tests = _missing(attributes, native, meant, is_netcdf) if native.kind in "iuf" else []
    packing, dtype = _packing(attributes, label), meant
    if packing:
        if native.kind not in "iufc":
            raise UnsupportedError(f"{label} has a {next(iter(packing))}, but holds {native}; save it unpacked")
        dtype = np.result_type(meant, *packing.values())
        dtype = dtype if dtype.kind in "fc" else np.dtype(np.float64)  # integers would wrap
        words = ", ".join(f"{key} {value!s}" for key, value in packing.items())
        stored = described(stored, words, f"{label} is unpacked with its {words}")
    if not (tests or packing or meant != native):
        return stored

    def decode(starts: Shape, values: Array) -> Array:
        values = values.astype(native, copy=False).view(meant)
        for compare, operand, reason in tests:
            found = np.isnan(values) if np.isnan(operand) else compare(values, operand)
            if found.any():
                place = np.argwhere(found)[0]
                raise ArgumentError(
                    f"{label} has a missing value at {tuple((place + starts).tolist())}: {values[tuple(place)]}, which "
                    f"{reason}; fill in the missing values, or save a part that has none"
                )
        if not packing:
            return values
        with np.errstate(all="ignore"):
            scale = packing.get("scale_factor", np.uint8(1))
            # The product is rounded to its own type before the offset is added, as in the library.
            scaled = values * scale if np.result_type(meant, scale).kind in "fc" else values.astype(dtype) * scale
            return np.asarray(scaled + packing.get("add_offset", 0), dtype)

    return converted(stored, dtype, decode)
