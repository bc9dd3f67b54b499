"""NumPy's arrays."""

import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

from distgemm.errors import UnsupportedError
from distgemm.layout.overlap import overlaps_itself
from distgemm.layout.view import View
from distgemm.problem.call import ArraySpec
from distgemm.problem.elements import numpy_dtype
from distgemm.runtime.adapters.base import Adapter, NeedsCopy, Reading, refuse_own_arithmetic, spec_of

_HOOKS = "__array_ufunc__", "__array_function__", "__matmul__", "__add__"


class NumpyAdapter(Adapter):
    library = "numpy"

    def claims(self, kind: type) -> bool:
        return issubclass(kind, np.ndarray)

    def check_class(self, kind: type) -> None:
        if "numpy.ma" in sys.modules and issubclass(kind, np.ma.MaskedArray):
            raise UnsupportedError("it is a masked array, whose mask would be lost; pass its .filled(0)")
        refuse_own_arithmetic(kind, np.ndarray, _HOOKS, "pass the plain numpy.ndarray that you mean")

    def read(self, array: Any) -> Reading:
        flags, unit = array.flags, array.itemsize
        spec = spec_of(array.dtype, array.shape, array.strides, unit, "numpy", None, False, flags.writeable)
        if spec is None or not flags.aligned:
            raise NeedsCopy(self, array, on_host=True)
        return spec, array.ctypes.data, array

    def identify(self, array: Any) -> tuple[int, Hashable]:
        return array.ctypes.data, (array.shape, array.strides, array.dtype, array.flags.num)

    def regular_copy(self, array: Any, stream: int | None) -> Reading:
        regular = array.astype(array.dtype.newbyteorder("="))
        in_bytes = View(0, (*array.shape, array.itemsize), (*array.strides, 1))
        regular.flags.writeable = array.flags.writeable and not overlaps_itself(in_bytes)
        return self.read(regular)

    def allocate(self, spec: ArraySpec, stream: int) -> tuple[Any, int]:
        array = np.empty(spec.view.shape, numpy_dtype(spec.dtype))
        return array, array.ctypes.data

    def borrowed_memory(self, array: Any) -> object | None:
        while isinstance(array.base, np.ndarray):
            array = array.base
        return None if array.base is None else array


NUMPY = NumpyAdapter()
