"""Refs in host memory as NumPy arrays, and copies between them."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distgemm.backends.protocols import Launch
from distgemm.layout.indices import Region, lengths, whole
from distgemm.layout.strided_copies import strided_pieces
from distgemm.layout.view import Order, View, blocks, merge_axes
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.problem.refs import Ref

Array = NDArray[Any]
BLOCK_ELEMENTS = 16384  # temporaries of this size stay in cache
_PyBUF_WRITE = 0x200
_memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def memory_at(address: int, nbytes: int) -> memoryview:
    """The caller keeps the memory alive."""
    memory: memoryview = _memory_at(address, nbytes, _PyBUF_WRITE)
    return memory


_ADDRESS_SPACE = memory_at(1, 2**62)  # a buffer for each array would cost as much as a small product


def array_maker(view: View, type_: ElementType) -> Callable[[int], Array]:
    """A function from a buffer's address to the view in it."""
    (offset, shape, strides), size, dtype = view, type_.size, type_.dtype
    if 0 in shape:  # its address may be null
        return lambda address: np.empty(shape, dtype)
    start, strides = offset * size - 1, tuple([stride * size for stride in strides])
    return lambda address: np.ndarray(shape, dtype, _ADDRESS_SPACE, address + start, strides)


def array_at(address: int, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...]) -> Array:
    """Its strides are in bytes."""
    return np.empty(shape, dtype) if 0 in shape else np.ndarray(shape, dtype, _ADDRESS_SPACE, address - 1, strides)


def components(values: Array) -> list[Array]:
    """The array itself, or its real and imaginary parts."""
    return [values.real, values.imag] if values.dtype.kind == "c" else [values]


def store(dest: Array, type_: ElementType, values: Array) -> None:
    """Rounds to nearest as the GPU does: fp8, int8 and int4 saturate, and int32 wraps."""
    if values.dtype != type_.dtype:
        if type_ is el.INT32:
            values = np.rint(values.astype(np.float64, copy=False)).astype(np.int64)
        elif type_.is_integer:
            values = np.clip(np.rint(np.nan_to_num(values.astype(np.float64))), -type_.largest - 1, type_.largest)
            values = values.astype(np.int8)
        elif type_ in el.FP8:
            values = np.clip(values.astype(np.float32), -type_.largest, type_.largest)
        elif type_ is el.BFLOAT16 or (values.dtype.kind == "V" and type_ is not el.FLOAT64) or values.itemsize == 1:
            values = values.astype(np.float32, copy=False)
    np.copyto(dest, values, casting="unsafe")


def copier(
    source: Ref, source_indices: Region | None, dest: Ref, dest_indices: Region | None, block: int = BLOCK_ELEMENTS
) -> Callable[[int, int], None]:
    """A function of the two buffers' addresses. Its temporaries have at most `block` elements."""
    conjugates = source.conjugated != dest.conjugated and source.type.is_complex
    is_direct = source.type is dest.type or {source.type, dest.type} <= {el.FLOAT16, *el.BLAS_TYPES}
    is_direct = is_direct or (dest.type in (el.FLOAT32, el.FLOAT64) and not source.type.is_complex)

    def put(into: Array, values: Array) -> None:
        if is_direct and conjugates:
            np.conjugate(values, out=into, casting="unsafe")
        elif is_direct:
            np.copyto(into, values, casting="unsafe")
        else:
            store(into, dest.type, values)

    pieces = strided_pieces(source.view, source_indices, dest.view, dest_indices)
    if pieces is None:
        return _indexed_copier(source, source_indices, dest, dest_indices, put, block)
    makers = []
    for source_view, dest_view in pieces:
        dest_view, source_view = merge_axes([dest_view, source_view])
        makers.append((array_maker(source_view, source.type), array_maker(dest_view, dest.type)))

    def copy(source_address: int, dest_address: int) -> None:
        for make_source, make_dest in makers:
            values, into = make_source(source_address), make_dest(dest_address)
            if is_direct:
                put(into, values)
                continue
            for index in block_indices(into.shape, block):
                put(into[index], values[index])

    return copy


def block_indices(shape: tuple[int, ...], most: int, order: Order | None = None) -> Any:
    return (tuple(slice(i, i + n) for i, n in zip(*box)) for box in blocks(shape, most, order))


def _indexed_copier(
    source: Ref,
    source_indices: Region | None,
    dest: Ref,
    dest_indices: Region | None,
    put: Callable[[Array, Array], None],
    block: int,
) -> Callable[[int, int], None]:
    gather_indices = source_indices or whole(source.view.shape), dest_indices or whole(dest.view.shape)
    make_source, make_dest = array_maker(source.view, source.type), array_maker(dest.view, dest.type)

    def copy(source_address: int, dest_address: int) -> None:
        values, into = make_source(source_address), make_dest(dest_address)
        for starts, shape in blocks(lengths(gather_indices[0]), block):
            taken, placed = (
                np.ix_(*(indices.take(i, i + n).members() for indices, i, n in zip(side, starts, shape)))
                for side in gather_indices
            )
            converted = np.empty(shape, dest.type.dtype)
            put(converted, values[taken])
            into[placed] = converted

    return copy


def clearer(dest: Ref) -> Launch:
    make = array_maker(dest.view, dest.type)
    return lambda frame: make(frame.addresses[dest.buffer]).fill(0)


def gather_on_host(ref: Ref, offsets: Array, address: int) -> Array:
    """The stored elements at these offsets from the ref's first."""
    (low, high), size = ref.view.span, ref.type.size
    elements = np.frombuffer(memory_at(address + low * size, (high - low) * size), ref.type.dtype)
    gathered: Array = elements[offsets + (ref.view.offset - low)]
    return gathered
