"""A `distgemm_desc` and its pointers as the arguments of `gemm`."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

from distgemm.capi import structs
from distgemm.capi.structs import choice, unless_unset
from distgemm.errors import ArgumentError
from distgemm.layout.indices import Shape
from distgemm.layout.layouts import BlockCyclic, Box, Layout, Partial, Replicated, Root, Sharded, whole_number
from distgemm.problem.call import checked_settings
from distgemm.problem.descriptor import GemmDesc, local_shape, stored_shape
from distgemm.problem.operands import about
from distgemm.problem.options import MatmulOptions
from distgemm.runtime.adapters.pointers import Pointer, pointer_to

Pointers = Sequence[int]  # of each operand in turn: its address, then its GPU or -1
_PLACE_FIELDS = [pattern.format(x) for pattern in ("ld{}", "{}_offset", "{}_stride") for x in "abcd"]
_VECTORS = ("bias", "a_scale", "b_scale", "d_scale")


class Product:
    """Owns all that it read, except the elements of the bias and the scales."""

    def __init__(self, address: int, ranks: int) -> None:
        raw = structs.struct_at(structs.Desc, address)
        self.desc = _gemm_desc(raw)
        own = [_type(raw, f"{x}_dtype") for x in "abcd"]
        self._dtypes = [each or choice(raw.dtype, structs.TYPES, "dtype") for each in (*own[:3], own[3] or own[2])]
        a, b, c, d = (_layout(raw, x, self.desc, ranks) for x in "abcd")
        grid = {structs.AXES[axis]: count for axis, count in enumerate(raw.split) if count}
        self.keywords: dict[str, Any] = {
            "a_layout": a or Replicated(),
            "b_layout": b or Replicated(),
            "c_layout": c,
            "out_layout": d or c or Replicated(),
            "options": _options(raw),
            "split": grid or "auto",
        }
        self.vectors: dict[str, Any] = {name: each for name in _VECTORS if (each := _vector(getattr(raw, name), name))}

    def operands(self, pointers: Pointers) -> tuple[Pointer, Pointer, Pointer | None, Pointer | None]:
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


def _type(raw: ctypes.Structure, field: str) -> str | None:
    return choice(number, structs.TYPES, field) if (number := getattr(raw, field)) else None


def _gemm_desc(raw: structs.Desc) -> GemmDesc:
    fields: dict[str, Any] = {name: unless_unset(getattr(raw, name)) for name in _PLACE_FIELDS}
    for name in ("m", "n", "k", "batch_count"):
        fields[name] = unless_unset(getattr(raw, name))
        if fields[name] is None:
            raise ArgumentError(f"{name} is unset, and has no default")
    for name, choices in (("trans_a", structs.OPS), ("trans_b", structs.OPS), ("order", structs.ORDERS)):
        fields[name] = choice(getattr(raw, name), choices, name)
    return GemmDesc(**fields, alpha=raw.alpha.value, beta=raw.beta.value)


def _layout(raw: structs.Desc, operand: str, desc: GemmDesc, ranks: int) -> Layout | None:
    given = getattr(raw, f"{operand}_layout")
    with about(f"{operand}_layout"):
        if not given.kind:
            if any(bytes(given)):
                raise ArgumentError("some of its fields are set, but not its kind")
            return None
        match choice(given.kind, structs.LAYOUTS, "kind"):
            case "root":
                return Root(given.root)
            case "sharded":
                return Sharded(choice(given.axis, structs.AXES, "axis"), given.sizes[:ranks] if given.sizes else None)
            case "block_cyclic":
                order = choice(given.order, structs.ORDERS, "order")
                return BlockCyclic(given.grid[:], given.block[:], given.source[:], order)
            case "box":
                return Box(stored_shape(desc, _role(operand)), given.start[:], given.shape[:])
            case "partial":
                return Partial()
        return Replicated()


def _options(raw: structs.Desc) -> MatmulOptions:
    fields: dict[str, Any] = {x: _type(raw, x) for x in ("type_a", "type_b", "type_c", "scale_type", "reduce_type")}
    fields |= {flag: getattr(raw, flag) for flag in ("fast_accum", "reproducible", "blocking")}
    return MatmulOptions(
        **fields,
        compute_type=choice(raw.compute_type, structs.COMPUTE_TYPES, "compute_type") if raw.compute_type else None,
        epilog=choice(raw.epilog, structs.EPILOGS, "epilog"),
        algo=choice(raw.algo, structs.ALGOS, "algo"),
        max_workspace_bytes=unless_unset(raw.max_workspace_bytes),
    )


def _vector(raw: structs.Vector, name: str) -> Pointer | None:
    if not any(bytes(raw)):
        return None
    length, dtype = whole_number(raw.length, f"{name}.length"), choice(raw.dtype, structs.TYPES, f"{name}.dtype")
    address = structs.not_null(raw.data, f"{name}.data") if length else 0
    return pointer_to(address, _device_finder()(address), dtype, length)


@cache
def _device_finder() -> Any:
    """libdistgemm.so is loaded, so its name finds it."""
    function = ctypes.CDLL("libdistgemm.so").distgemm_private_device_of
    function.argtypes = [ctypes.c_void_p]
    return function
