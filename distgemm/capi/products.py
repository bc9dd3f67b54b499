"""A `distgemm_desc` and its pointers as the arguments of `gemm`.

Programs change extents and offsets from call to call, but seldom types, layouts or options. So those are cached, each
by its own bytes of the descriptor.
"""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from distgemm.capi import structs
from distgemm.capi.structs import UNSET, choice, unless_unset
from distgemm.errors import ArgumentError
from distgemm.layout.block_cyclic import BlockCyclic
from distgemm.layout.indices import Shape
from distgemm.layout.layouts import Box, Layout, Partial, Replicated, Root, Sharded, whole_number
from distgemm.problem.call import checked_settings
from distgemm.problem.descriptor import GemmDesc, local_shape, stored_shape
from distgemm.problem.operands import about
from distgemm.problem.options import MatmulOptions
from distgemm.runtime.adapters.pointers import Pointer, pointer_to

Pointers = Sequence[int]  # of each operand in turn: its address, then its GPU or -1


def _span(first: str, last: str) -> slice:
    """The bytes of a descriptor from one field to another, inclusive."""
    end = getattr(structs.Desc, last)
    return slice(getattr(structs.Desc, first).offset, end.offset + end.size)


_SIZES, _SIZES_FORMAT = _span("m", "beta"), struct.Struct("7q 4d")
_PLACES, _PLACES_FORMAT = _span("lda", "d_stride"), struct.Struct("12q")
_DTYPES = _span("dtype", "d_dtype")
_LAYOUTS = {x: _span(f"{x}_layout", f"{x}_layout") for x in "abcd"}
_VECTORS = _span("bias", "d_scale")
_NO_VECTORS = bytes(_VECTORS.stop - _VECTORS.start)
_OPTIONS = slice(structs.Desc.split.offset, None)  # with any field that a later release appends
_REPLICATED = Replicated()


class Product:
    """A descriptor as `gemm`'s `desc` and keywords. It copies all but the elements of the bias and the scales."""

    def __init__(self, address: int, ranks: int) -> None:
        raw = structs.struct_at(structs.Desc, address)
        data = bytes(raw)
        self.desc = desc = _gemm_desc(data)
        self._dtypes = _dtypes(data[_DTYPES])
        a, b, c, d = [_layout(data[span], operand, desc, ranks) for operand, span in _LAYOUTS.items()]
        options, split = _options_and_split(data[_OPTIONS])
        self.keywords: dict[str, Any] = {
            "a_layout": a or _REPLICATED,
            "b_layout": b or _REPLICATED,
            "c_layout": c,
            "out_layout": d or c or _REPLICATED,
            "options": options,
            "split": split,
        }
        self.vectors: dict[str, Any] = {} if data[_VECTORS] == _NO_VECTORS else _vectors(raw)

    def operands(self, pointers: Pointers) -> tuple[Pointer, Pointer, Pointer | None, Pointer | None]:
        """`gemm`'s a, b, c and d."""
        a, a_device, b, b_device, c, c_device, d, d_device = pointers
        a_type, b_type, c_type, d_type = self._dtypes
        # A NULL d that cannot stand for C is passed on, and refused wherever D has elements.
        is_in_place = not d and c_type == d_type
        return (
            pointer_to(a, a_device, a_type),
            pointer_to(b, b_device, b_type),
            pointer_to(c, c_device, c_type) if c or not d else None,
            None if is_in_place else pointer_to(d, d_device, d_type),
        )

    def local_shape(self, operand: int, rank: int, ranks: int) -> Shape:
        name = choice(operand, structs.OPERANDS, "operand")
        return local_shape(self.desc, checked_settings(*self.keywords.values()), _role(name), rank, ranks)


def _role(operand: str) -> str:
    return "out" if operand == "d" else operand


def _partial_desc(span: slice, data: bytes) -> structs.Desc:
    """A descriptor with `data` in that span, and 0 elsewhere."""
    raw = structs.Desc()
    ctypes.memmove(ctypes.addressof(raw) + span.start, data, len(data))
    return raw


def _type(raw: structs.Desc, field: str) -> str | None:
    return choice(number, structs.TYPES, field) if (number := getattr(raw, field)) else None


@lru_cache(maxsize=256)
def _dtypes(data: bytes) -> tuple[str, ...]:
    """The stored types of A, B, C and D."""
    raw = _partial_desc(_DTYPES, data)
    a, b, c, d = (_type(raw, f"{x}_dtype") for x in "abcd")
    return tuple(each or choice(raw.dtype, structs.TYPES, "dtype") for each in (a, b, c, d or c))


def _gemm_desc(data: bytes) -> GemmDesc:
    sizes = _SIZES_FORMAT.unpack(data[_SIZES])
    m, n, k, batch_count, trans_a, trans_b, order, alpha_re, alpha_im, beta_re, beta_im = sizes
    if UNSET in sizes[:4]:
        raise ArgumentError(f"{('m', 'n', 'k', 'batch_count')[sizes.index(UNSET)]} is unset, and has no default")
    places: list[Any] = [None if each == UNSET else each for each in _PLACES_FORMAT.unpack(data[_PLACES])]
    lda, ldb, ldc, ldd, a_offset, b_offset, c_offset, d_offset, a_stride, b_stride, c_stride, d_stride = places
    return GemmDesc(
        m,
        n,
        k,
        alpha=structs.scalar_value(alpha_re, alpha_im),
        beta=structs.scalar_value(beta_re, beta_im),
        trans_a=choice(trans_a, structs.OPS, "trans_a"),
        trans_b=choice(trans_b, structs.OPS, "trans_b"),
        lda=lda,
        ldb=ldb,
        ldc=ldc,
        ldd=ldd,
        a_offset=a_offset,
        b_offset=b_offset,
        c_offset=c_offset,
        d_offset=d_offset,
        a_stride=a_stride,
        b_stride=b_stride,
        c_stride=c_stride,
        d_stride=d_stride,
        batch_count=batch_count,
        order=choice(order, structs.ORDERS, "order"),
    )


def _layout(data: bytes, operand: str, desc: GemmDesc, ranks: int) -> Layout | None:
    """The layout that these bytes of a `distgemm_layout` describe, or None if they are all 0."""
    given = _cached_layout(data, operand)
    if not isinstance(given, structs.Layout):
        return given
    with about(f"{operand}_layout"):
        if structs.LAYOUTS[given.kind] == "box":
            return Box(stored_shape(desc, _role(operand)), given.start[:], given.shape[:])
        return Sharded(choice(given.axis, structs.AXES, "axis"), given.sizes[:ranks])


@lru_cache(maxsize=1024)
def _cached_layout(data: bytes, operand: str) -> Layout | structs.Layout | None:
    """The layout, or the struct where its bytes do not say all: a box has the call's extents, and sizes lie apart."""
    given = structs.Layout.from_buffer_copy(data)
    with about(f"{operand}_layout"):
        if not given.kind:
            if any(data):
                raise ArgumentError("some of its fields are set, but not its kind")
            return None
        match choice(given.kind, structs.LAYOUTS, "kind"):
            case "replicated":
                return _REPLICATED
            case "partial":
                return Partial()
            case "root":
                return Root(given.root)
            case "sharded" if not given.sizes:
                return Sharded(choice(given.axis, structs.AXES, "axis"))
            case "block_cyclic":
                order = choice(given.order, structs.ORDERS, "order")
                return BlockCyclic(given.grid[:], given.block[:], given.source[:], order)
    return given


@lru_cache(maxsize=256)
def _options_and_split(data: bytes) -> tuple[MatmulOptions, dict[str, int] | str]:
    raw = _partial_desc(_OPTIONS, data)
    if list(raw.split) == [structs.SPLIT_TUNE, 0, 0, 0]:
        return _options(raw), "tune"
    return _options(raw), {structs.AXES[axis]: count for axis, count in enumerate(raw.split) if count} or "auto"


def _options(raw: structs.Desc) -> MatmulOptions:
    fields: dict[str, Any] = {x: _type(raw, x) for x in ("type_a", "type_b", "type_c", "scale_type", "reduce_type")}
    fields |= {flag: getattr(raw, flag) for flag in ("fast_accum", "reproducible", "blocking")}
    return MatmulOptions(
        **fields,
        compute_type=choice(raw.compute_type, structs.COMPUTE_TYPES, "compute_type") if raw.compute_type else None,
        epilog=choice(raw.epilog, structs.EPILOGS, "epilog"),
        algo=choice(raw.algo, structs.ALGOS, "algo"),
        fill=choice(raw.fill, structs.FILLS, "fill"),
        max_workspace_bytes=unless_unset(raw.max_workspace_bytes),
    )


def _vectors(raw: structs.Desc) -> dict[str, Pointer]:
    """The bias and the scales that are present, by keyword."""
    given = {name: getattr(raw, name) for name in ("bias", "a_scale", "b_scale", "d_scale")}
    return {name: _vector(each, name) for name, each in given.items() if each.data or each.length or each.dtype}


def _vector(raw: structs.Vector, name: str) -> Pointer:
    length, dtype = whole_number(raw.length, f"{name}.length"), choice(raw.dtype, structs.TYPES, f"{name}.dtype")
    address = structs.not_null(raw.data, f"{name}.data") if length else 0
    return pointer_to(address, _device_finder()(address), dtype, length)


@cache
def _device_finder() -> Any:
    """The C function that gives a pointer's GPU. libdistgemm.so is loaded, so its name finds it."""
    function = ctypes.CDLL("libdistgemm.so").distgemm_private_device_of
    function.argtypes = [ctypes.c_void_p]
    return function
