"""`MatmulOptions` and its enumerations."""

from dataclasses import dataclass, fields
from enum import Enum, StrEnum, auto
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from distgemm.errors import ArgumentError
from distgemm.layout.layouts import whole_number
from distgemm.problem.elements import element_type

_Choice = TypeVar("_Choice", bound=Enum)


class ComputeType(StrEnum):
    """The arithmetic of the products and their sums."""

    COMPUTE_16F = "16f"
    COMPUTE_32F = "32f"
    COMPUTE_32F_FAST_TF32 = "32f_fast_tf32"
    COMPUTE_32F_FAST_16F = "32f_fast_16f"
    COMPUTE_32F_FAST_16BF = "32f_fast_16bf"
    COMPUTE_64F = "64f"
    COMPUTE_32I = "32i"
    EMULATED = "emulated"


class Epilog(StrEnum):
    """What is applied to the finished sums. GELU is the tanh form."""

    DEFAULT = auto()
    RELU = auto()
    GELU = auto()
    BIAS = auto()
    RELU_BIAS = auto()
    GELU_BIAS = auto()


class GemmAlgo(StrEnum):
    """Which of cuBLASLt's candidates multiplies. None of them lowers accuracy."""

    DEFAULT = auto()
    DEFAULT_TENSOR_OP = auto()
    ALGO0 = auto()
    ALGO1 = auto()
    ALGO2 = auto()
    ALGO3 = auto()
    ALGO4 = auto()
    ALGO5 = auto()
    ALGO6 = auto()
    ALGO7 = auto()
    ALGO8 = auto()
    ALGO9 = auto()
    ALGO10 = auto()
    ALGO11 = auto()
    ALGO12 = auto()
    ALGO13 = auto()
    ALGO14 = auto()
    ALGO15 = auto()
    ALGO16 = auto()
    ALGO17 = auto()
    ALGO0_TENSOR_OP = auto()
    ALGO1_TENSOR_OP = auto()
    ALGO2_TENSOR_OP = auto()
    AUTOTUNE = auto()


class Fill(StrEnum):
    """The part of a square result that is computed and written."""

    FULL = auto()
    LOWER = auto()
    UPPER = auto()


def _member(choices: type[_Choice], value: Any, field: str) -> _Choice:
    # Names only: other bindings number the same members in different ways.
    for member in choices:
        if isinstance(value, str) and value.lower() in (member.value, member.name.lower()):
            return member
    raise ArgumentError(f"{field} is {value!r}; use one of {', '.join(each.value for each in choices)}")


_FLAGS = (
    "transpose_a",
    "transpose_b",
    "conjugate_transpose_a",
    "conjugate_transpose_b",
    "fast_accum",
    "blocking",
    "reproducible",
)
TYPE_FIELDS = ("type_a", "type_b", "type_c", "type_d", "scale_type", "reduce_type")


@dataclass(frozen=True, kw_only=True)
class MatmulOptions:
    """How to multiply. Enumerations may be given by name, and types by name or dtype."""

    transpose_a: bool = False
    transpose_b: bool = False
    conjugate_transpose_a: bool = False
    conjugate_transpose_b: bool = False
    type_a: Any = None
    type_b: Any = None
    type_c: Any = None
    type_d: Any = None
    compute_type: ComputeType | str | None = None
    scale_type: Any = None
    reduce_type: Any = None
    epilog: Epilog | str = Epilog.DEFAULT
    fast_accum: bool = False
    max_workspace_bytes: int | None = None
    blocking: bool = True
    algo: GemmAlgo | str = GemmAlgo.DEFAULT
    reproducible: bool = False
    fill: str = Fill.FULL

    def __post_init__(self) -> None:
        settled: dict[str, Any] = {
            "epilog": _member(Epilog, self.epilog, "epilog"),
            "algo": _member(GemmAlgo, self.algo, "algo"),
            "fill": _member(Fill, self.fill, "fill"),
        }
        if self.compute_type is not None:
            settled["compute_type"] = _member(ComputeType, self.compute_type, "compute_type")
        if self.max_workspace_bytes is not None:
            settled["max_workspace_bytes"] = whole_number(self.max_workspace_bytes, "max_workspace_bytes")
        for field in _FLAGS:
            value = getattr(self, field)
            if not isinstance(value, int | np.bool_) or value not in (0, 1):
                raise ArgumentError(f"{field} must be True or False, not {value!r}")
            settled[field] = bool(value)
        for field in TYPE_FIELDS:
            if getattr(self, field) is not None:
                settled[field] = element_type(getattr(self, field), field).dtype
        for field, value in settled.items():
            object.__setattr__(self, field, value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MatmulOptions) and self._values == other._values

    def __hash__(self) -> int:
        return hash(self._values)

    @cached_property
    def _values(self) -> tuple[Any, ...]:
        """With names for the types, since NumPy's comparison takes float64 for None."""
        values = (getattr(self, field.name) for field in fields(self))
        return tuple(value.name if isinstance(value, np.dtype) else value for value in values)


def transposes(options: MatmulOptions, role: str) -> bool:
    """Whether op(A) or op(B) is a transpose, conjugated or not."""
    return bool(getattr(options, f"transpose_{role}") or getattr(options, f"conjugate_transpose_{role}"))
