"""NetCDF's classic and 64-bit offset formats, through SciPy. NetCDF4 is HDF5."""

from pathlib import Path
from typing import Any

import numpy as np

from distgemm.outofcore.files import cf
from distgemm.outofcore.files.arrays import FileArray, checked_shape, chosen_name, described, reading, sliced
from distgemm.outofcore.files.interface import Format, library, starts_with


def _variables(path: Path) -> dict[str, Any]:
    """By name. Their elements are mapped, and the map outlives the file object."""
    io = library("scipy.io", "scipy", path)
    with reading(path, "a whole NetCDF3 file"), io.netcdf_file(path, mmap=True) as file:
        # Names are UTF-8, which SciPy takes for Latin-1.
        return {name.encode("latin-1").decode(errors="replace"): each for name, each in file.variables.items()}


def _open(path: Path, name: str | None) -> FileArray:
    variables = _variables(path)
    name = chosen_name(path, name, list(variables))
    values, label = np.atleast_1d(variables[name].data), f"{path}:{name}"
    array = sliced(path, checked_shape(values.shape, values.itemsize, label), values.dtype, False, lambda: values)
    return cf.decoded(described(array, "NetCDF3"), vars(variables[name]), label, is_netcdf=True)


FORMAT = Format("NetCDF3", starts_with(b"CDF\1", b"CDF\2"), _open, has_complex=False)
