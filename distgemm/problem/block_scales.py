"""Scales that each hold for one block of op(A) or op(B). The factor is multiplied by them before the product."""

from dataclasses import replace

from distgemm.errors import UnsupportedError
from distgemm.layout.indices import Shape
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType, element_type, narrowest_holding
from distgemm.problem.operands import Operand
from distgemm.problem.options import ComputeType, MatmulOptions
from distgemm.problem.precision import natural_result
from distgemm.quantities import ceil_div

BLOCK = 128


def block_shapes(role: str, lines: int, k: int) -> dict[Shape, Shape]:
    """The shapes of a block scale for a factor with this many rows (A) or columns (B), each with its block's."""
    way = 1 if role == "a_scale" else -1
    return {(ceil_div(lines, side), ceil_div(k, BLOCK))[::way]: (side, BLOCK)[::way] for side in (BLOCK, 1)}


def tied_to(scale: Operand, factor: Operand, block: Shape) -> Operand:
    """The scale along the factor's last two axes, and broadcast over the batch."""
    if scale.stored.is_complex:
        raise UnsupportedError(f"it is {scale.stored}, but block scales are real; pass a complex factor as alpha")
    batch = len(factor.axes) - 2
    scale = scale.reshaped(batch + 2)
    return replace(scale, axes=(None,) * batch + factor.axes[-2:], block=(1,) * batch + block)


def scaled_types(
    a: Operand, b: Operand, out: ElementType | None, options: MatmulOptions, partial_result: bool
) -> tuple[ElementType, ElementType, ElementType | None]:
    """The types of A and B once their block scales are applied, and that of the result."""
    for conflicts, option in (
        (options.reproducible, "reproducible=True"),
        (options.compute_type is ComputeType.EMULATED, "compute_type='emulated'"),
        (options.fast_accum, "fast_accum"),
    ):
        if conflicts:
            raise UnsupportedError(f"block scales do not go with {option}; leave it out, or scale the operand first")
    stated = out if options.type_d is None else element_type(options.type_d)
    wide = narrowest_holding(a.type, b.type, el.FLOAT32)
    if options.compute_type is ComputeType.COMPUTE_64F:
        wide = narrowest_holding(wide, el.FLOAT64)
    wide = wide.complex if stated and stated.is_complex else wide
    natural = natural_result(a.type, b.type)
    default = None if partial_result or natural.is_integer else natural
    return wide if a.block_scale else a.type, wide if b.block_scale else b.type, out if stated else default
