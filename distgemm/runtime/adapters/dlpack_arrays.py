"""Any other library's arrays, through DLPack or `__cuda_array_interface__`."""

import importlib
from typing import Any

import numpy as np

from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.problem.call import ArraySpec
from distgemm.runtime.adapters.base import Adapter, Reading, respecified
from distgemm.runtime.adapters.cupy_arrays import CUPY
from distgemm.runtime.adapters.numpy_arrays import NUMPY

_HOST_DEVICES = (1, 3)  # DLPack's numbers for the CPU and for pinned memory
_MEANINGS = "mask", "unit", "units"  # attributes of wrappers that export only their bare numbers


class DlpackAdapter(Adapter):
    """A spec's library is "dlpack:" and the module of the array's API namespace, if it has one."""

    library = "dlpack"
    exports_finished_arrays = True

    def claims(self, kind: type) -> bool:
        return True  # the protocols may be attributes of the object

    def read(self, array: Any) -> Reading:
        name = type(array).__name__
        if not (hasattr(array, "__dlpack__") or hasattr(array, "__cuda_array_interface__")):
            raise ArgumentError(
                f"it is a {name}; pass a NumPy, CuPy or PyTorch array, or one that has DLPack or "
                "__cuda_array_interface__"
            )
        for meaning in _MEANINGS:
            if (value := getattr(array, meaning, None)) is not None and not callable(value):
                raise UnsupportedError(f"it is a {name}, whose {meaning} would be lost; pass the plain array")
        try:
            spec, address, owner = _imported(array)
        except (BufferError, TypeError, ValueError, RuntimeError, ImportError) as error:
            raise UnsupportedError(f"its {name} cannot be read in place: {error}") from error
        if hasattr(array, "__array_namespace__"):
            spec = respecified(spec, f"dlpack:{array.__array_namespace__().__name__}", spec.writable)
        elif spec.device is not None:
            spec = respecified(spec, "dlpack:", spec.writable)
        return spec, address, owner

    def allocate(self, spec: ArraySpec, stream: int) -> tuple[Any, int]:
        return (NUMPY if spec.device is None else CUPY).allocate(spec, stream)

    def export(self, array: Any, spec: ArraySpec) -> Any:
        if not (module := spec.library.removeprefix("dlpack:")):
            return array
        namespace = importlib.import_module(module)
        if isinstance(array, np.ndarray) and array.dtype.kind == "V":
            # NumPy exports none of the types of ml_dtypes, so an empty export only serves to find the host device.
            return namespace.asarray(array, device=namespace.from_dlpack(np.empty(1, np.float32)).device)
        return namespace.from_dlpack(array)

    def current_stream(self) -> int | None:
        """CuPy imports the arrays, and orders them before its own current stream."""
        return CUPY.current_stream()


def _imported(array: Any) -> Reading:
    """The array as NumPy or CuPy sees it. That view keeps the original alive."""
    has_dlpack = hasattr(array, "__dlpack__")
    if has_dlpack and array.__dlpack_device__()[0] in _HOST_DEVICES:
        # NumPy's DLPack import knows none of the types of ml_dtypes.
        is_narrow = getattr(getattr(array, "dtype", None), "kind", "") == "V"
        return NUMPY.read(np.asarray(array) if is_narrow else np.from_dlpack(array))
    import cupy

    if has_dlpack:
        return CUPY.read(cupy.from_dlpack(array))
    spec, address, owner = CUPY.read(cupy.asarray(array))
    return respecified(spec, spec.library, not array.__cuda_array_interface__["data"][1]), address, owner


DLPACK = DlpackAdapter()
