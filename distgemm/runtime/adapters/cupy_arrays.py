"""CuPy's arrays."""

import sys
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import numpy as np

from distgemm.errors import UnsupportedError
from distgemm.problem.call import ArraySpec
from distgemm.problem.elements import FP8, INT4, numpy_dtype
from distgemm.runtime.adapters.base import Adapter, Reading, refuse_own_arithmetic, spec_of

_HOOKS = "__array_ufunc__", "__array_function__", "__matmul__", "__add__"


class CupyAdapter(Adapter):
    library = "cupy"

    def claims(self, kind: type) -> bool:
        return "cupy" in sys.modules and issubclass(kind, sys.modules["cupy"].ndarray)

    def check_class(self, kind: type) -> None:
        refuse_own_arithmetic(kind, sys.modules["cupy"].ndarray, _HOOKS, "pass the plain cupy.ndarray that you mean")

    def read(self, array: Any) -> Reading:
        memory, unit = array.data, array.itemsize
        address = memory.ptr
        spec = spec_of(array.dtype, array.shape, array.strides, unit, "cupy", memory.device_id, False, True)
        if spec is None or address % unit:
            raise UnsupportedError("its elements are not aligned to their size on the GPU; pass a copy")
        return spec, address, array

    def identify(self, array: Any) -> tuple[int, Hashable]:
        memory = array.data
        return memory.ptr, (array.shape, array.strides, array.dtype, memory.device_id)

    def allocate(self, spec: ArraySpec, stream: int) -> tuple[Any, int]:
        cupy = sys.modules["cupy"]
        if cupy.cuda.get_current_stream().ptr == stream:
            array = cupy.empty(spec.view.shape, cupy_dtype(spec.dtype))
        else:
            with cupy.cuda.Stream.from_external(_Handle(stream)) if stream else cupy.cuda.Stream.null:
                array = cupy.empty(spec.view.shape, cupy_dtype(spec.dtype))
        return array, array.data.ptr

    def current_stream(self) -> int | None:
        cupy = sys.modules.get("cupy")
        return cupy and cupy.cuda.get_current_stream().ptr  # type: ignore[return-value]


class _Handle:
    def __init__(self, handle: int) -> None:
        self.handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@lru_cache
def cupy_dtype(name: str) -> np.dtype[Any]:
    """CuPy has no fp8 or int4 arrays, so it gets their bits."""
    return numpy_dtype("uint8" if name in (type_.name for type_ in (*FP8, INT4)) else name)


CUPY = CupyAdapter()
