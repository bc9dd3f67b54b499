"""Callers' arrays as forms and addresses, and new arrays of their kind."""

import importlib
import os
import sys
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import numpy as np

from distgemm.errors import ArgumentError, MemoryLimitError, UnsupportedError
from distgemm.model.call import ArrayForm, FilePlace
from distgemm.model.descriptor import C_LIBRARY
from distgemm.model.elements import FP8, INT4, element_type, numpy_dtype
from distgemm.model.indices import Shape
from distgemm.model.operations import BUFFER_ALIGNMENT
from distgemm.model.overlap import overlaps_itself
from distgemm.model.view import View

Reading = tuple[ArrayForm, int, Any]  # the form, the first element's address, and what keeps it valid
_DLPACK_HOST_DEVICES = (1, 3)  # CPU and pinned memory
_FOREIGN = "dlpack:"
_ADDRESS_SPACE = 2**57


@lru_cache(maxsize=1024)
def _form(
    dtype: Any, shape: Shape, strides: Shape, library: str, device: int | None, conjugated: bool, writable: bool
) -> ArrayForm | None:
    """None if the strides are not whole elements. They are given in bytes, but by PyTorch in elements."""
    unit = 1 if library == "torch" else max(dtype.itemsize, 1)
    steps = tuple(stride if extent > 1 else 0 for extent, stride in zip(shape, strides))
    if any(step % unit for step in steps) or not getattr(dtype, "isnative", True):
        return None
    view = View(0, tuple(shape) or (1,), tuple(step // unit for step in steps) or (0,))
    name = str(dtype).removeprefix("torch.")
    return ArrayForm(name, dtype.itemsize, view, library, device, conjugated, writable)


def _read_numpy(array: Any) -> Reading:
    flags = array.flags
    form = _form(array.dtype, array.shape, array.strides, "numpy", None, False, flags.writeable)
    if form is None or not flags.aligned:
        regular = array.astype(array.dtype.newbyteorder("="))
        in_bytes = View(0, (*array.shape, array.itemsize), (*array.strides, 1))
        regular.flags.writeable = flags.writeable and not overlaps_itself(in_bytes)
        return _read_numpy(regular)
    return form, array.ctypes.data, array


def place_in_file(array: Any) -> FilePlace | None:
    """None unless the array is a view of a `numpy.memmap` that writes through to a file with a name."""
    root = array
    while isinstance(getattr(root, "base", None), np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or root.mode not in ("r+", "w+") or not root.filename:
        return None
    try:
        status = os.stat(root.filename)
    except OSError:
        return None
    offset = root.offset + array.ctypes.data - root.ctypes.data
    return FilePlace((os.uname().nodename, status.st_dev, status.st_ino), offset)


def _read_cupy(array: Any) -> Reading:
    memory = array.data
    form = _form(array.dtype, array.shape, array.strides, "cupy", memory.device_id, False, True)
    if form is None or memory.ptr % form.itemsize:
        raise UnsupportedError("its elements are not aligned to their size on the GPU; pass a copy")
    return form, memory.ptr, array


def _read_torch(tensor: Any) -> Reading:
    if not (tensor.is_cuda or tensor.is_cpu) or tensor.layout is not sys.modules["torch"].strided:
        raise UnsupportedError(f"it is a {tensor.layout} tensor on {tensor.device}; pass a dense CPU or CUDA one")
    is_negated = tensor.is_neg()
    if is_negated:
        tensor = tensor.resolve_neg()
    device = tensor.get_device() if tensor.is_cuda else None
    form = _form(tensor.dtype, tensor.shape, tensor.stride(), "torch", device, tensor.is_conj(), not is_negated)
    assert form is not None
    return form, tensor.data_ptr(), tensor


def _read_foreign(array: Any) -> Reading:
    try:
        form, address, owner = _read_by_protocol(array)
    except (BufferError, TypeError, RuntimeError, ImportError) as error:
        raise UnsupportedError(f"its {type(array).__name__} cannot be read in place: {error}") from error
    if hasattr(array, "__array_namespace__"):
        form = form._replace(library=_FOREIGN + array.__array_namespace__().__name__)
    elif form.device is not None:
        form = form._replace(library=_FOREIGN)
    return form, address, (owner, array)


def _read_by_protocol(array: Any) -> Reading:
    has_dlpack = hasattr(array, "__dlpack__")
    if has_dlpack and array.__dlpack_device__()[0] in _DLPACK_HOST_DEVICES:
        # NumPy's DLPack import knows none of the types of ml_dtypes.
        is_narrow = getattr(getattr(array, "dtype", None), "kind", "") == "V"
        return _read_numpy(np.asarray(array) if is_narrow else np.from_dlpack(array))
    import cupy

    if has_dlpack:
        return _read_cupy(cupy.from_dlpack(array))
    form, address, owner = _read_cupy(cupy.asarray(array))
    return form._replace(writable=not array.__cuda_array_interface__["data"][1]), address, owner


def _read_sequence(values: Any) -> Reading:
    try:
        form, address, array = _read_numpy(np.array(values))
    except ValueError as error:
        raise ArgumentError(f"it is not rectangular: {error}") from None
    return form._replace(writable=False), address, array


class Pointer:
    """A C or Fortran caller's memory, as a flat buffer. It is never changed."""

    __slots__ = ("address", "form")

    def __init__(self, address: int, form: ArrayForm) -> None:
        self.address, self.form = address, form


@lru_cache(maxsize=1024)
def _pointer_form(device: int, dtype: str, length: int | None) -> ArrayForm:
    size = element_type(dtype).size
    view = View(0, (_ADDRESS_SPACE // size if length is None else length,), (int(length not in (0, 1)),))
    return ArrayForm(dtype, size, view, C_LIBRARY, None if device < 0 else device)


@lru_cache(maxsize=1024)
def pointer_to(address: int, device: int, dtype: str, length: int | None = None) -> Pointer:
    """`device` is -1 for host memory. A buffer of unknown length is as long as it needs to be, but NULL is empty."""
    return Pointer(address, _pointer_form(device, dtype, length if address else 0))


def _read_pointer(pointer: Pointer) -> Reading:
    form = pointer.form
    # C aligns a complex number only as its parts, but the GPU loads it whole.
    unit = form.itemsize // 2 if form.device is None and "complex" in form.dtype else form.itemsize
    if pointer.address % unit:
        raise ArgumentError(f"the pointer {pointer.address:#x} to {form.dtype} is not aligned to {unit} bytes")
    return form, pointer.address, pointer


def _find_reader(kind: type) -> Callable[[Any], Reading]:
    if issubclass(kind, np.ma.MaskedArray):
        raise UnsupportedError("it is a masked array, whose mask would be lost; pass its .filled(0)")
    if issubclass(kind, np.ndarray):
        return _read_numpy
    for module, name, reader in (("cupy", "ndarray", _read_cupy), ("torch", "Tensor", _read_torch)):
        if module in sys.modules and issubclass(kind, getattr(sys.modules[module], name)):
            return reader
    return _read_sequence if issubclass(kind, list | tuple) else _read_unknown


def _read_unknown(array: Any) -> Reading:
    if hasattr(array, "__dlpack__") or hasattr(array, "__cuda_array_interface__"):
        return _read_foreign(array)
    raise ArgumentError(
        f"it is a {type(array).__name__}; pass a NumPy, CuPy or PyTorch array, or one that has DLPack or "
        "__cuda_array_interface__"
    )


class _Readers(dict[type, Callable[[Any], Reading]]):
    def __missing__(self, kind: type) -> Callable[[Any], Reading]:
        reader = self[kind] = _find_reader(kind)
        return reader


READERS = _Readers({Pointer: _read_pointer})


def _identify_cupy(array: Any) -> tuple[int, Hashable]:
    memory = array.data
    address = memory.ptr
    return address, (address % BUFFER_ALIGNMENT, array.shape, array.strides, array.dtype, memory.device_id)


def _identify_torch(tensor: Any) -> tuple[int, Hashable]:
    address, views = tensor.data_ptr(), (tensor.is_conj(), tensor.is_neg())
    return address, (address % BUFFER_ALIGNMENT, tensor.shape, tensor.stride(), tensor.dtype, tensor.device, views)


def _identify_pointer(pointer: Pointer) -> tuple[int, Hashable]:
    return pointer.address, (pointer.address % BUFFER_ALIGNMENT, pointer.form)


class _Identifiers(dict[type, Callable[[Any], tuple[int, Hashable]]]):
    """By type, the quickest way to an array's address and to all else that a plan depends on. KeyError if none."""

    def __missing__(self, kind: type) -> Callable[[Any], tuple[int, Hashable]]:
        identify = self[kind] = {_read_cupy: _identify_cupy, _read_torch: _identify_torch}[READERS[kind]]
        return identify


IDENTIFIERS = _Identifiers({Pointer: _identify_pointer})


def device_of(array: Any) -> int | None:
    """The GPU that holds an array. Any error is left to the call, which reports it on every rank."""
    try:
        return None if isinstance(array, np.ndarray) else READERS[type(array)](array)[0].device
    except Exception:
        return None


def allocate(form: ArrayForm, stream: int) -> tuple[Any, int]:
    """A new array and its address. Device memory pools are ordered by stream, so they must know the stream."""
    shape = form.view.shape
    try:
        if form.library == "torch":
            return _allocate_torch(form, stream)
        if form.device is None:
            array: Any = np.empty(shape, numpy_dtype(form.dtype))
            return array, array.ctypes.data
        import cupy

        is_current = cupy.cuda.get_current_stream().ptr == stream
        with nullcontext() if is_current else _cupy_stream(stream):
            array = cupy.empty(shape, _cupy_dtype(form.dtype))
        return array, array.data.ptr
    except (MemoryError, ValueError) as error:
        raise MemoryLimitError(
            f"no memory for a result of shape {shape} and type {form.dtype} ({error}); pass `out`, which may be "
            "a memory map, or choose an out_layout that divides it"
        ) from None


class _StreamHandle:
    def __init__(self, handle: int) -> None:
        self.handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def _cupy_stream(handle: int) -> Any:
    import cupy

    return cupy.cuda.Stream.from_external(_StreamHandle(handle)) if handle else cupy.cuda.Stream.null


@lru_cache
def _cupy_dtype(name: str) -> np.dtype[Any]:
    """CuPy has no fp8 or int4 arrays, so it gets their bits."""
    return numpy_dtype("uint8" if name in (type_.name for type_ in (*FP8, INT4)) else name)


def _allocate_torch(form: ArrayForm, stream: int) -> tuple[Any, int]:
    import torch

    dtype = getattr(torch, form.dtype)
    if form.device is None:
        try:
            tensor = torch.empty(form.view.shape, dtype=dtype, device="cpu")
        except RuntimeError as error:
            raise MemoryError(str(error).splitlines()[0]) from None
        return tensor, tensor.data_ptr()
    is_current = torch.cuda.current_stream().cuda_stream == stream
    other = None if is_current else torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream()
    try:
        with torch.cuda.stream(other) if other else nullcontext():
            tensor = torch.empty(form.view.shape, dtype=dtype, device="cuda")
    except torch.cuda.OutOfMemoryError as error:
        raise MemoryError(str(error).split(". ")[0]) from None
    return tensor, tensor.data_ptr()


def is_foreign(library: str) -> bool:
    return library.startswith(_FOREIGN)


def hand_over(array: Any, library: str) -> Any:
    """A finished NumPy or CuPy result as an array of another library, if that has an array API namespace."""
    if library == _FOREIGN:
        return array
    namespace = importlib.import_module(library.removeprefix(_FOREIGN))
    if isinstance(array, np.ndarray) and array.dtype.kind == "V":
        # NumPy exports none of the types of ml_dtypes, so an empty export only serves to find the host device.
        return namespace.asarray(array, device=namespace.from_dlpack(np.empty(1, np.float32)).device)
    return namespace.from_dlpack(array)
