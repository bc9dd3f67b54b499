"""The global product that the ranks' calls describe together."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

from distgemm.model.indices import Shape
from distgemm.model.operands import (
    Operand,
)
from distgemm.model.operations import Epilogue
from distgemm.model.options import MatmulOptions
from distgemm.model.precision import Precision
from distgemm.model.result import Result


@dataclass(frozen=True)
class Problem:
    extents: Shape  # one or more batch axes, then m, n and k; k is 0 when alpha is
    a: Operand
    b: Operand
    result: Result
    extras: Mapping[str, Operand]  # those of the epilogue's operands that are read
    epilogue: Epilogue  # without refs
    precision: Precision
    options: MatmulOptions
    grid: tuple[int, ...] | None  # the forced ranks along batch, m, n and k
    c_is_out: frozenset[int]  # ranks that update C in place

    @property
    def d(self) -> Operand:
        return self.result.operand

    @property
    def ranks(self) -> int:
        return self.a.distribution.ranks

    @property
    def inputs(self) -> list[Operand]:
        """The operands that are read."""
        return [*([self.a, self.b] if self.extents[-1] else []), *self.extras.values()]

    @property
    def flops(self) -> int:
        return prod(self.extents) * (8 if self.precision.sums.is_complex else 2)


def axis_names(rows: str, columns: str, ndim: int, transposed: bool, batched: bool) -> dict[str, int]:
    """The axis numbers that the product's names stand for in an array as passed."""
    first, second = (columns, rows) if transposed else (rows, columns)
    return {**({"batch": 0} if batched else {}), first: ndim - 2, second: ndim - 1}
