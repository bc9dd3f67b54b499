"""The global product that the ranks' calls describe together."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from distgemm.emulation.moduli import Pass, passes
from distgemm.ir.operations import EpilogTerms, Ref
from distgemm.layout.distribution import Distribution, Holding
from distgemm.layout.indices import Shape
from distgemm.layout.view import View
from distgemm.problem.elements import FLOAT64
from distgemm.problem.operands import Operand
from distgemm.problem.options import MatmulOptions
from distgemm.problem.precision import Precision
from distgemm.problem.result import Result


@dataclass(frozen=True)
class Problem:
    extents: Shape  # one or more batch axes, then m, n and k; k is 0 when alpha is
    a: Operand
    b: Operand
    result: Result
    extras: Mapping[str, Operand]  # those of the epilog's operands that are read
    epilog: EpilogTerms  # without refs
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

    @cached_property
    def norms(self) -> list[Operand]:
        """For an emulated product, those of A's rows and of B's columns. The guard gives every rank all of them."""
        if not self.precision.exactness:
            return []
        found, k_axis = [], len(self.extents) - 1
        for factor in (self.a, self.b):
            along_k = k_axis - (1 if factor is self.a else 2)
            shape = tuple(1 if axis == along_k else n for axis, n in enumerate(factor.distribution.shape))
            axes = tuple(None if axis == k_axis else axis for axis in factor.axes)
            refs = (Ref(f"{factor.name}.norms", FLOAT64, View.dense(shape)),) * self.ranks
            everywhere = Distribution.everywhere(shape, self.ranks, Holding.REPLICAS)
            found.append(Operand(f"{factor.name}.norms", everywhere, refs, FLOAT64, FLOAT64, axes))
        return found

    @cached_property
    def passes(self) -> list[Pass]:
        """Of an emulated product. A device may cut k shorter than here, and then need a modulus less."""
        exactness, sums = self.precision.exactness, self.precision.sums
        return passes(exactness, min(self.extents[-1], 1 << 16), sums.is_complex) if exactness else []

    @cached_property
    def finishers(self) -> dict[str, Operand]:
        """What is read where the sums are finished. The norms move there under names of their own."""
        return {**self.extras, **{f"{each.name}.out": replace(each, name=f"{each.name}.out") for each in self.norms}}

    @property
    def flops(self) -> int:
        return prod(self.extents) * (8 if self.precision.sums.is_complex else 2)


def axis_names(rows: str, columns: str, ndim: int, transposed: bool, batched: bool) -> dict[str, int]:
    """The axis numbers that the product's names stand for in an array as passed."""
    first, second = (columns, rows) if transposed else (rows, columns)
    return {**({"batch": 0} if batched else {}), first: ndim - 2, second: ndim - 1}
