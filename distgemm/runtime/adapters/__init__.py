"""Adapters between callers' arrays and specs with addresses. A new kind of array is one module, named in `_ALL`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from distgemm.errors import ArgumentError, MemoryLimitError
from distgemm.problem.call import ArraySpec
from distgemm.runtime.adapters.base import Adapter, NeedsCopy, Reading, respecified
from distgemm.runtime.adapters.conjugates import CONJUGATES
from distgemm.runtime.adapters.cupy_arrays import CUPY
from distgemm.runtime.adapters.dlpack_arrays import DLPACK
from distgemm.runtime.adapters.numpy_arrays import NUMPY
from distgemm.runtime.adapters.pointers import POINTERS
from distgemm.runtime.adapters.torch_tensors import TORCH

_MOST_AXES = 64  # NumPy's limit, which also ends the walk over a list that contains itself


class _SequenceAdapter(Adapter):
    """Lists and tuples, which become read-only NumPy arrays."""

    def claims(self, kind: type) -> bool:
        return issubclass(kind, list | tuple)

    def read(self, values: Any) -> Reading:
        _check_members(values, _MOST_AXES)
        try:
            array = np.array(values)
        except ValueError as error:
            raise ArgumentError(f"it is not rectangular: {error}") from None
        spec, address, array = NUMPY.regular_copy(array, None)
        return respecified(spec, spec.library, False), address, array


def _check_members(values: Iterable[Any], depth: int) -> None:
    """Refuses what would be refused by itself, since `numpy.array` takes the bare numbers of anything."""
    adapters = [ADAPTERS[kind] for kind in set(map(type, values))]
    if _SEQUENCES in adapters:
        if not depth:
            raise ArgumentError(f"it is nested more than {_MOST_AXES} deep")
        for each in values:
            if isinstance(each, list | tuple):
                _check_members(each, depth - 1)


_SEQUENCES = _SequenceAdapter()
_ALL = NUMPY, CUPY, TORCH, POINTERS, CONJUGATES, _SEQUENCES, DLPACK  # the last claims everything
_BY_LIBRARY = {adapter.library: adapter for adapter in _ALL}


class _ByClass(dict[type, Adapter]):
    def __missing__(self, kind: type) -> Adapter:
        adapter = next(each for each in _ALL if each.claims(kind))
        adapter.check_class(kind)
        self[kind] = adapter
        return adapter


ADAPTERS = _ByClass()  # looking up a class whose meaning would be lost raises UnsupportedError


def adapter_for(spec: ArraySpec) -> Adapter:
    return _BY_LIBRARY.get(spec.library, DLPACK)


def current_streams() -> list[int]:
    """Those of all libraries that are using the GPU."""
    return list({stream for adapter in _ALL if (stream := adapter.current_stream()) is not None})


def spec_of_array(array: Any) -> ArraySpec:
    try:
        return ADAPTERS[type(array)].read(array)[0]
    except NeedsCopy as irregular:
        return irregular.adapter.regular_copy(irregular.array, None)[0]


def device_of(array: Any) -> int | None:
    """The GPU that holds an array. Any error is left to the call, which reports it on every rank."""
    try:
        return None if isinstance(array, np.ndarray) else spec_of_array(array).device
    except Exception:
        return None


def allocate(spec: ArraySpec, stream: int) -> tuple[Any, int]:
    """A new array and its address."""
    try:
        return adapter_for(spec).allocate(spec, stream)
    except (MemoryError, ValueError) as error:
        raise MemoryLimitError(
            f"no memory for a result of shape {spec.view.shape} and type {spec.dtype} ({error}); pass `out`, which "
            "may be a memory map, or choose an out_layout that divides it"
        ) from None
