"""QUDA's strided-batched GEMM: `QudaBLASParam` and `blas_gemm`."""

import struct
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from distgemm.api import gemm
from distgemm.errors import ArgumentError
from distgemm.layout.layouts import whole_number
from distgemm.problem.descriptor import GemmDesc
from distgemm.runtime.adapters import spec_of_array
from distgemm.runtime.adapters.torch_tensors import untraced
from distgemm.runtime.arguments import as_scalar
from distgemm.runtime.context import context_for, local_context

__all__ = ["QudaBLASParam", "blas_gemm"]

_ENUMS = {
    "trans_a": ("N", "T", "C"),
    "trans_b": ("N", "T", "C"),
    "data_type": ("S", "D", "C", "Z"),
    "data_order": ("row", "col"),
}
_DTYPES = {"S": "float32", "D": "float64", "C": "complex64", "Z": "complex128"}
_LEADING_FIELDS = ("trans_a", "trans_b", "m", "n", "k", "lda", "ldb", "ldc")
_PLACE_FIELDS = ("a_offset", "b_offset", "c_offset", "a_stride", "b_stride", "c_stride")
_TRAILING_FIELDS = ("batch_count", "data_type", "data_order")
# QUDA 1.1.0's struct, and the later one with blas_type after struct_size and inv_mat_size after beta.
_STRUCTS = {112: struct.Struct("=Q14i4d3i4x"), 120: struct.Struct("=Qi14i4x4di3i")}
_UNSET_SIZE = 2**64 - 2**31  # (size_t)INT_MIN, as newQudaBLASParam() leaves it


@dataclass(kw_only=True)
class QudaBLASParam:
    """QUDA's struct. Enumerations take their letters or QUDA's integers. `struct_size` is 112 or 120."""

    trans_a: str | int = "N"
    trans_b: str | int = "N"
    m: int
    n: int
    k: int
    lda: int
    ldb: int
    ldc: int
    a_offset: int = 0
    b_offset: int = 0
    c_offset: int = 0
    a_stride: int = 1
    b_stride: int = 1
    c_stride: int = 1
    alpha: complex = 1
    beta: complex = 0
    batch_count: int = 1
    data_type: str | int = "S"
    data_order: str | int = "row"
    struct_size: int = 112

    def __post_init__(self) -> None:
        for field in _ENUMS:
            setattr(self, field, self._letter(field))

    def _letter(self, field: str) -> str:
        value, letters = getattr(self, field), _ENUMS[field]
        for number, letter in enumerate(letters):
            if str(value).lower() == letter.lower() or (isinstance(value, int | np.integer) and value == number):
                return letter
        raise ArgumentError(f"{field} is {value!r}; use one of {', '.join(letters)}, or 0 to {len(letters) - 1}")

    def to_bytes(self) -> bytes:
        """The C struct, in the version that `struct_size` names."""
        if (size := whole_number(self.struct_size, "struct_size")) not in _STRUCTS:
            raise ArgumentError(f"struct_size is {size}; QUDA's struct has 112 or 120 bytes")

        def numbers(fields: tuple[str, ...]) -> list[int]:
            return [_ENUMS[f].index(self._letter(f)) if f in _ENUMS else getattr(self, f) for f in fields]

        zero = [0] * (size == 120)
        try:
            scalars = [
                part
                for each in (as_scalar(self.alpha, "alpha"), as_scalar(self.beta, "beta"))
                for part in (each.real, each.imag)
            ]
            leading, trailing = numbers(_LEADING_FIELDS + _PLACE_FIELDS), numbers(_TRAILING_FIELDS)
            return _STRUCTS[size].pack(size, *zero, *leading, *scalars, *zero, *trailing)
        except (struct.error, TypeError) as error:
            raise ArgumentError(f"a field does not fit QUDA's struct, whose integers have 32 bits: {error}") from None

    @classmethod
    def from_bytes(cls, data: bytes) -> "QudaBLASParam":
        """Reads either version. The length tells which, since callers may leave `struct_size` unset."""
        try:
            data = memoryview(data).tobytes()
        except (TypeError, ValueError):
            raise ArgumentError(f"data is a {type(data).__name__}; pass the struct's bytes") from None
        if len(data) not in _STRUCTS:
            raise ArgumentError(f"got {len(data)} bytes, but QUDA's struct has 112 or 120")
        size, *values = _STRUCTS[len(data)].unpack(data)
        if size not in (len(data), _UNSET_SIZE, 0):
            raise ArgumentError(f"struct_size is {size}, but {len(data)} bytes were given")
        if len(data) == 120:
            del values[-4]
            if blas_type := values.pop(0):
                raise ArgumentError(f"blas_type is {blas_type}; distgemm does only GEMM, which is 0")
        fields = dict(zip(_LEADING_FIELDS + _PLACE_FIELDS, values)) | dict(zip(_TRAILING_FIELDS, values[-3:]))
        return cls(**fields, alpha=complex(*values[14:16]), beta=complex(*values[16:18]), struct_size=len(data))


def _descriptor(param: QudaBLASParam, stride_unit: str | None, has_layouts: bool) -> GemmDesc:
    if not isinstance(param, QudaBLASParam):
        raise ArgumentError(f"param is {param!r}; pass a QudaBLASParam")
    if not isinstance(stride_unit, str | None) or stride_unit not in (None, "matrices", "elements"):
        raise ArgumentError(f"stride_unit is {stride_unit!r}; use 'matrices' or 'elements'")
    sizes = {f: whole_number(getattr(param, f), f, 1) for f in (*_LEADING_FIELDS[2:], "batch_count")}
    places: dict[str, Any] = {f: whole_number(getattr(param, f), f) for f in _PLACE_FIELDS}
    trans_a, trans_b, data_type, order = map(param._letter, _ENUMS)
    if stride_unit != "elements":
        m, n, k = sizes["m"], sizes["n"], sizes["k"]
        stored = {"a": (m, k) if trans_a == "N" else (k, m), "b": (k, n) if trans_b == "N" else (n, k), "c": (m, n)}
        sizes["batch_count"] = max(1, sizes["batch_count"] // max(1, *(places[f"{x}_stride"] for x in "abc")))
        for x, (rows, columns) in stored.items():
            matrix = sizes[f"ld{x}"] * (rows if order == "row" else columns)
            count = max(places[f"{x}_stride"], 1)
            if count > 1 and has_layouts:
                raise ArgumentError("with layouts, a stride of several matrices needs stride_unit='elements'")
            places[f"{x}_stride"] = count * matrix if count > 1 else None  # None is one of this rank's own matrices
    alpha, beta = (
        each.real if data_type in "SD" else each
        for each in (as_scalar(param.alpha, "alpha"), as_scalar(param.beta, "beta"))
    )
    return GemmDesc(**sizes, **places, alpha=alpha, beta=beta, trans_a=trans_a, trans_b=trans_b, order=order)


@untraced
def blas_gemm(
    a: Any, b: Any, c: Any, param: QudaBLASParam, *, stride_unit: str | None = None, comm: Any = None, **keywords: Any
) -> Any:
    """Updates and returns `c`, as `blasGEMMQuda` does. The call is local to its rank unless `comm` is given.

    With `stride_unit="matrices"` strides count whole matrices, 0 acts as 1, and `batch_count` is divided by
    the largest stride, as in QUDA's cuBLAS back end. With "elements" they count elements, 0 shares a matrix,
    and `batch_count` products run. Other keywords are those of `distgemm.gemm`.
    """
    context = local_context(a) if comm is None else context_for(comm, a)
    has_layouts = any(name.endswith("_layout") for name in keywords)

    def check() -> None:
        _descriptor(param, stride_unit, has_layouts)
        letter = param._letter("data_type")
        for name, array in zip("abc", (a, b, c)):
            if array is not None and (dtype := spec_of_array(array).dtype) != _DTYPES[letter]:
                raise ArgumentError(f"{name} is {dtype}, but data_type {letter!r} means {_DTYPES[letter]}")

    context._dispatcher.together(check)
    if stride_unit is None and param.batch_count > 1 and max(param.a_stride, param.b_stride, param.c_stride) > 1:
        warnings.warn(
            "strides are read as whole matrices, as by QUDA's cuBLAS back end, which also divides batch_count by "
            "the largest; pass stride_unit='matrices' to confirm, or 'elements' if they count elements",
            stacklevel=3,
        )
    return gemm(_descriptor(param, stride_unit, has_layouts), a, b, c, comm=context, **keywords)
