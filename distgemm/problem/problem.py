"""The global product that the ranks' calls describe together."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import NamedTuple

from distgemm.layout.indices import Shape
from distgemm.layout.triangle import Triangle
from distgemm.problem.axes import Axes
from distgemm.problem.elements import E4M3, FLOAT32, FP8, ElementType
from distgemm.problem.operands import Operand
from distgemm.problem.options import ComputeType, MatmulOptions
from distgemm.problem.precision import Precision
from distgemm.problem.refs import EpilogTerms
from distgemm.problem.result import Result
from distgemm.problem.subscripts import Contraction


class PartialSums(NamedTuple):
    """How sums over a part of k are kept."""

    type: ElementType
    wire: ElementType  # in which they cross ranks
    planes: int = 1  # the number of such arrays
    are_plain: bool = True  # whether they are the sums themselves, which need no rounding before the epilog


@dataclass(frozen=True)
class Problem:
    axes: Axes
    extents: Shape  # along those axes; k is 0 when alpha is
    a: Operand
    b: Operand
    result: Result
    extras: Mapping[str, Operand]  # those of the epilog's operands that are read
    epilog: EpilogTerms  # without refs
    precision: Precision
    options: MatmulOptions
    grid: tuple[int, ...] | None  # the forced ranks along batch, m, n and k
    c_is_out: frozenset[int]  # ranks that update C in place
    unread: tuple[Operand, ...]  # that were passed, and whose shapes had to fit
    contraction: Contraction | None = field(default=None, kw_only=True)  # an einsum's subscripts
    # The ranks whose A and B start at one address.
    shared_factors: frozenset[int] = field(default=frozenset(), kw_only=True)

    @property
    def d(self) -> Operand:
        return self.result.operand

    @property
    def ranks(self) -> int:
        return self.a.distribution.ranks

    @cached_property
    def k(self) -> int:
        """The number of terms in each sum."""
        return prod(self.extents[self.axes.summed])

    @property
    def output_shape(self) -> Shape:
        return self.extents[self.axes.outputs]

    @cached_property
    def triangle(self) -> Triangle | None:
        """The part of D that is computed and written, unless all of it is."""
        return None if self.options.fill == "full" else Triangle(self.options.fill)

    @property
    def result_axes(self) -> list[int]:
        """The product's axis for each of the result's, as the caller sees it."""
        return [self.d.passed_axes.index(axis) for axis in range(len(self.result.shape))]

    @property
    def inputs(self) -> list[Operand]:
        """The caller's operands that are read."""
        return [*([self.a, self.b, *self.block_scales] if self.k else []), *self.extras.values()]

    @property
    def block_scales(self) -> list[Operand]:
        return [scale for factor in (self.a, self.b) if (scale := factor.block_scale)]

    @property
    def is_scaled_fp8(self) -> bool:
        """Whether it is of the kind whose block scales Hopper's tensor cores apply themselves."""
        types = {self.a.type, self.b.type}
        is_fp8 = len(self.block_scales) == 2 and E4M3 in types and types <= set(FP8) and self.precision.sums is FLOAT32
        return is_fp8 and self.precision.compute is ComputeType.COMPUTE_32F and not (self.triangle or self.contraction)

    @property
    def factors(self) -> list[Operand]:
        """What each step brings to its tiles: A, B, and then their scales."""
        return [self.a, self.b, *self.a.scales, *self.b.scales] if self.k else []

    @property
    def output_operands(self) -> Mapping[str, Operand]:
        """What is brought to where the sums are finished."""
        return self.extras

    @cached_property
    def partial_sums(self) -> PartialSums:
        return PartialSums(self.precision.sums, self.precision.wire)

    @property
    def packing_reserve(self) -> int:
        """The bytes that the search leaves for packed tiles, where the limit is ample."""
        return 96 << 20

    @property
    def packed_element_bytes(self) -> int:
        """A bound for what one element of a packed tile takes, on any device."""
        return max(self.partial_sums.type.size, 8 if self.precision.sums.is_integer else 4)

    @property
    def flops(self) -> int:
        return prod(self.extents) * (8 if self.precision.sums.is_complex else 2)
