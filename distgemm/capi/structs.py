"""The structs and constants of distgemm.h.

`Config`, `Desc` and `GroupedDesc` may gain fields at their end, whose default must be 0. The other structs lie
inside them, or have no size field, so they never change.
"""

import ctypes
from collections.abc import Mapping
from ctypes import c_char_p, c_double, c_int64, c_void_p
from typing import Any, TypeVar

from distgemm.errors import ArgumentError

UNSET = -(2**63 - 1)
NO_COMM = -1
SPLIT_TUNE = -1
_Choice = TypeVar("_Choice")
_Struct = TypeVar("_Struct", "Config", "Desc", "GroupedDesc")


def _numbered(names: str, first: int = 0) -> dict[int, str]:
    return dict(enumerate(names.split(), first))


BACKENDS = _numbered("auto cuda cpu")
TRANSPORTS = _numbered("auto nccl mpi")
CHECKS = _numbered("first always never")
OPS = _numbered("N T C")
ORDERS = _numbered("row col")
AXES = _numbered("batch m n k")
OPERANDS = _numbered("a b c d")
TYPES = _numbered(
    "float32 float64 complex64 complex128 float16 bfloat16 float8_e4m3fn float8_e5m2 int8 int4 int32", first=1
)
LAYOUTS = _numbered("replicated root sharded block_cyclic box partial", first=1)
COMPUTE_TYPES = _numbered("16f 32f 32f_fast_tf32 32f_fast_16f 32f_fast_16bf 64f 32i emulated", first=1)
EPILOGS = _numbered("default relu gelu bias relu_bias gelu_bias")
ALGOS = _numbered("default default_tensor_op autotune")
ALGOS |= {100 + i: f"algo{i}" for i in range(18)} | {200 + i: f"algo{i}_tensor_op" for i in range(3)}
FILLS = _numbered("full lower upper")
STRIDE_UNITS = _numbered("matrices elements", first=1)


def _fields(names: str, kind: Any = c_int64) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


def scalar_value(re: float, im: float) -> complex:
    """A `distgemm_scalar` as a number, which is a float unless it has an imaginary part."""
    return complex(re, im) if im else re


class Scalar(ctypes.Structure):
    _fields_ = _fields("re im", c_double)

    @property
    def value(self) -> complex:
        return scalar_value(self.re, self.im)


class Config(ctypes.Structure):
    name, released_sizes = "config", (64,)
    _fields_ = (
        *_fields("struct_size backend transport device memory_limit check_replicas"),
        ("timeout", c_double),
        ("machine", c_char_p),
    )


class Layout(ctypes.Structure):
    _fields_ = (
        *_fields("kind root axis"),
        ("sizes", ctypes.POINTER(c_int64)),
        *_fields("grid block source", c_int64 * 2),
        ("order", c_int64),
        *_fields("start shape", c_int64 * 3),
    )


class Vector(ctypes.Structure):
    _fields_ = (("data", c_void_p), *_fields("length dtype"))


class Desc(ctypes.Structure):
    name, released_sizes = "desc", (1000,)
    _fields_ = (
        *_fields("struct_size m n k batch_count trans_a trans_b order"),
        *_fields("alpha beta", Scalar),
        *_fields("dtype a_dtype b_dtype c_dtype d_dtype lda ldb ldc ldd"),
        *_fields("a_offset b_offset c_offset d_offset a_stride b_stride c_stride d_stride"),
        *_fields("a_layout b_layout c_layout d_layout", Layout),
        *_fields("bias a_scale b_scale d_scale", Vector),
        ("split", c_int64 * 4),
        *_fields("type_a type_b type_c compute_type scale_type reduce_type epilog algo max_workspace_bytes"),
        *_fields("fast_accum reproducible blocking fill"),
    )


class GroupedDesc(ctypes.Structure):
    name, released_sizes = "grouped_desc", ()
    _fields_ = (
        *_fields("struct_size count"),
        *_fields("m n k lda ldb ldc a_offset b_offset c_offset", c_void_p),
        *_fields("trans_a trans_b order"),
        *_fields("alpha beta", Scalar),
        *_fields("dtype compute_type blocking"),
    )


def struct_at(kind: type[_Struct], address: int) -> _Struct:
    """A copy of the caller's struct, with 0 in the fields that its header did not have yet."""
    name, due = kind.name, ctypes.sizeof(kind)
    size = c_int64.from_address(not_null(address, name)).value
    if size == due:
        return kind.from_buffer_copy(kind.from_address(address))
    if size > due:
        raise ArgumentError(
            f"{name}.struct_size is {size}, but this library's is {due}; if the program was compiled with a newer "
            f"distgemm.h, upgrade distgemm and run build-c again, and otherwise start from distgemm_{name}_init()"
        )
    if size not in kind.released_sizes:
        raise ArgumentError(
            f"{name}.struct_size is {size}, which no release of distgemm.h has; start from distgemm_{name}_init()"
        )
    struct = kind()
    ctypes.memmove(ctypes.byref(struct), address, size)
    return struct


def not_null(address: int, name: str) -> int:
    if not address:
        raise ArgumentError(f"{name} is NULL")
    return address


def choice(number: int, choices: Mapping[int, _Choice], name: str) -> _Choice:
    """What one of distgemm.h's constants stands for. `name` is the field that holds it."""
    if number not in choices:
        known = ", ".join(f"{key} ({value})" for key, value in list(choices.items())[:12])
        raise ArgumentError(f"{name} is {number}; use distgemm.h's constant for one of {known}")
    return choices[number]


def number_of(value: str, choices: Mapping[int, str]) -> int:
    """The constant of distgemm.h that stands for `value`."""
    return next(number for number, each in choices.items() if each == value)


def unless_unset(number: int) -> int | None:
    return None if number == UNSET else number
