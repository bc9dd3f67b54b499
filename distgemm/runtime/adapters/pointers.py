"""A C or Fortran caller's pointers."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

from distgemm.errors import ArgumentError
from distgemm.layout.view import View
from distgemm.problem.call import ArraySpec
from distgemm.problem.descriptor import C_LIBRARY
from distgemm.problem.elements import element_type
from distgemm.runtime.adapters.base import Adapter, Reading
from distgemm.runtime.adapters.cupy_arrays import CUPY

_ADDRESS_SPACE = 2**57


class Pointer:
    """The caller's memory, as a flat buffer. It is never changed."""

    __slots__ = ("__weakref__", "address", "spec")

    def __init__(self, address: int, spec: ArraySpec) -> None:
        self.address, self.spec = address, spec


@lru_cache(maxsize=1024)
def _buffer_spec(device: int, dtype: str, length: int | None) -> ArraySpec:
    size = element_type(dtype).size
    view = View(0, (_ADDRESS_SPACE // size if length is None else length,), (int(length not in (0, 1)),))
    return ArraySpec(dtype, size, view, C_LIBRARY, None if device < 0 else device)


@lru_cache(maxsize=1024)
def pointer_to(address: int, device: int, dtype: str, length: int | None = None) -> Pointer:
    """`device` is -1 for host memory. A buffer of unknown length is as long as it needs to be, but NULL is empty."""
    return Pointer(address, _buffer_spec(device, dtype, length if address else 0))


class PointerAdapter(Adapter):
    library = C_LIBRARY

    def claims(self, kind: type) -> bool:
        return kind is Pointer

    def identify(self, pointer: Any) -> tuple[int, Hashable]:
        spec, address, _ = self.read(pointer)
        return address, spec

    def read(self, pointer: Any) -> Reading:
        spec, address = pointer.spec, pointer.address
        if address % spec.itemsize:
            # C aligns a complex number only as its parts, but the GPU loads it whole.
            unit = spec.itemsize // 2 if spec.device is None and "complex" in spec.dtype else spec.itemsize
            if address % unit:
                raise ArgumentError(f"the pointer {address:#x} to {spec.dtype} is not aligned to {unit} bytes")
        return spec, address, pointer

    def current_stream(self) -> int | None:
        return CUPY.current_stream()

    def borrowed_memory(self, pointer: Pointer) -> object | None:
        return pointer


POINTERS = PointerAdapter()
