"""Element types, and which of them holds which."""

import re
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from distgemm.errors import UnsupportedError
from distgemm.quantities import ceil_div


@dataclass(frozen=True, eq=False, repr=False)
class ElementType:
    """One instance exists for each type, so types compare by identity."""

    name: str
    size: int
    digits: int  # bits of significand, or of magnitude for an integer
    largest: float
    smallest: float  # the least positive value, subnormals included
    is_complex: bool = False
    is_integer: bool = False

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.name)

    @property
    def roundoff(self) -> float:
        return 0.0 if self.is_integer else 2.0**-self.digits

    @property
    def flops_per_term(self) -> int:
        """The real operations in one multiply-add."""
        return 8 if self.is_complex else 2

    @property
    def real(self) -> "ElementType":
        return {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}.get(self, self)

    @property
    def complex(self) -> "ElementType":
        return COMPLEX64 if COMPLEX64.holds(self) else COMPLEX128

    def holds(self, other: "ElementType") -> bool:
        """Whether every value of `other` is a value of this type."""
        return (
            self.is_complex >= other.is_complex
            and self.is_integer <= other.is_integer
            and self.digits >= other.digits
            and self.largest >= other.largest
            and self.smallest <= other.smallest
        )


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """ml_dtypes can take longer to import than all the rest, so only a job that has its types pays for it."""
    if name.startswith(("int4", "float8", "bfloat16")):
        import ml_dtypes  # noqa: F401 (it teaches NumPy the names)
    return np.dtype(name)


def _floating(scalar: Any) -> ElementType:
    dtype, info = np.dtype(scalar), np.finfo(scalar)
    limits = float(info.max), float(info.smallest_subnormal)
    return ElementType(dtype.name, dtype.itemsize, int(info.nmant) + 1, *limits, dtype.kind == "c")


def _integer(bits: int) -> ElementType:
    return ElementType(f"int{bits}", ceil_div(bits, 8), bits - 1, 2 ** (bits - 1) - 1, 1, is_integer=True)


INT4, INT8, INT32 = map(_integer, (4, 8, 32))
E4M3 = ElementType("float8_e4m3fn", 1, 4, 448.0, 2.0**-9)
E5M2 = ElementType("float8_e5m2", 1, 3, 57344.0, 2.0**-16)
BFLOAT16 = ElementType("bfloat16", 2, 8, 2.0**128 - 2.0**120, 2.0**-133)
FLOAT16 = _floating(np.float16)
FLOAT32 = _floating(np.float32)
FLOAT64 = _floating(np.float64)
COMPLEX64 = _floating(np.complex64)
COMPLEX128 = _floating(np.complex128)

FP8 = (E4M3, E5M2)
BLAS_TYPES = (FLOAT32, FLOAT64, COMPLEX64, COMPLEX128)
NARROWEST_FIRST = (INT4, INT8, E4M3, E5M2, BFLOAT16, FLOAT16, INT32, *BLAS_TYPES)

_SHORT_NAMES = {
    FLOAT64: "f64 fp64 double d real64 real*8",
    FLOAT32: "f32 fp32 single s real32 real*4",
    COMPLEX128: "c128 z cdouble double_complex complex*16",
    COMPLEX64: "c64 c csingle complex*8",
    FLOAT16: "f16 fp16 half h",
    BFLOAT16: "bf16",
    E4M3: "e4m3 e4m3fn fp8 fp8_e4m3 fp8_e4m3fn f8_e4m3",
    E5M2: "e5m2 fp8_e5m2 f8_e5m2",
    INT32: "",
    INT8: "",
    INT4: "",
}
# NumPy means one type by each of these, and C or the ML libraries another.
_AMBIGUOUS = {"float": "float32 or float64", "complex": "complex64 or complex128", "i8": "int8"}
_BY_NAME = {name: type_ for type_, short in _SHORT_NAMES.items() for name in (type_.name, *short.split())}


def element_type(spec: Any, what: str = "the type") -> ElementType:
    """The type meant by a name, a NumPy or PyTorch dtype, or a scalar class."""
    if isinstance(spec, ElementType):
        return spec
    name = re.sub(r"^(?:torch|np|numpy)\.", "", re.sub(r"[- ]", "_", str(spec).strip().lower()))
    if name not in _BY_NAME and not isinstance(spec, str) and spec is not None:
        try:
            name = np.dtype(spec).name
        except (TypeError, ValueError):
            name = repr(spec)
    if name in _AMBIGUOUS:
        raise UnsupportedError(f"{what} is {name!r}, which can mean two types; write {_AMBIGUOUS[name]}")
    if name not in _BY_NAME:
        known = ", ".join(type_.name for type_ in reversed(NARROWEST_FIRST) if type_ is not INT32)
        raise UnsupportedError(f"{what} is {name}, which distgemm does not multiply; use one of {known}")
    return _BY_NAME[name]


@cache
def narrowest_holding(*types: ElementType) -> ElementType:
    return next(wide for wide in NARROWEST_FIRST if all(wide.holds(type_) for type_ in types))


@cache
def opaque_type(dtype: np.dtype[Any]) -> ElementType:
    """A type that can be moved but not converted or added."""
    if dtype.kind not in "biufc" or dtype.itemsize > 16:
        raise UnsupportedError(f"arrays of {dtype} cannot be moved; use a numeric type of at most 16 bytes")
    return ElementType(dtype.name, dtype.itemsize, 0, 0, 0)
