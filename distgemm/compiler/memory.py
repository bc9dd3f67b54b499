"""The memory limit that a refusal names.

Planning stops at the first stage that does not fit, and the later ones are then unknown. So the figure adds up a
bound for every stage, each at well under the most steps allowed. A smaller limit may work too.
"""

from dataclasses import replace
from math import prod
from typing import NamedTuple

from distgemm.emulation.error_bound import RangeStats
from distgemm.emulation.moduli import Exactness
from distgemm.errors import MemoryLimitError
from distgemm.ir.operations import Ref
from distgemm.layout.distribution import Holding
from distgemm.layout.indices import Shape
from distgemm.layout.view import View
from distgemm.problem.elements import FLOAT64
from distgemm.problem.operands import Operand
from distgemm.problem.options import ComputeType
from distgemm.problem.precision import addend_type
from distgemm.problem.problem import Problem
from distgemm.quantities import ceil_div, format_bytes, round_up

MOST_STEPS = 1 << 15  # beyond this, planning and launching would outlast the product
SUMMED = ".summed"  # ends the name of the buffer in which a Partial factor is summed for the guard
RANGES = Ref("spreads", FLOAT64, View.dense((2, len(RangeStats._fields))))  # of A and of B
_LONGEST_LINE = 16  # no device pads a packed tile's extents to a multiple of more
_PADDING_BYTES = 64 << 10  # of a move's collectives, and of the alignment of its buffers


class Need(NamedTuple):
    """What a job takes beside the buffers of its moves."""

    kept: int = 0  # bytes that the guard holds, and that were taken off the caller's limit
    reserve: int = _PADDING_BYTES

    def refusal(self, buffers: int, limit: int) -> MemoryLimitError:
        """`limit` is what the kept bytes leave. A search leaves up to a quarter of it to the engine."""
        limit += self.kept
        need = max(self.kept + ceil_div(buffers * 4, 3) + self.reserve, limit + self.reserve)
        return MemoryLimitError(
            f"the smallest workable step needs {need} bytes ({format_bytes(need)}) of workspace on a rank, with an "
            f"ample reserve for packing, but the limit is {limit} bytes ({format_bytes(limit)}); raise memory_limit, "
            "free some memory, or use more ranks"
        )


def need_of(problem: Problem, tile: Shape) -> Need:
    """`tile` is the largest that a rank multiplies, over all steps. Packing is sure of an eighth of the limit."""
    kept = sum(kept_buffers(problem).values())
    return Need(kept, 8 * _packed_bytes(problem, tile) + (guard_bytes(problem) if kept else 0))


def kept_buffers(problem: Problem) -> dict[str, int]:
    """The buffers that last from the guard's programs to the product's, at their largest over the ranks."""
    if not problem.precision.exactness:
        if problem.options.compute_type is not ComputeType.EMULATED or 0 in problem.extents:
            return {}
        # They are also there when the guard has chosen a native product.
        problem = replace(problem, precision=replace(problem.precision, exactness=Exactness(0)))
    operands = [*problem.norms, *filter(_is_summed, (problem.a, problem.b))]
    sizes = {ref.buffer: each for each in operands for ref in each.refs if ref}
    kept = {name: int(each.distribution.sizes.max()) * each.type.size for name, each in sizes.items()}
    return kept | {RANGES.buffer: RANGES.nbytes}


def guard_bytes(problem: Problem) -> int:
    """A limit, beside the kept buffers, within which the guard can sum and read both factors."""
    found = [ceil_div(sum(kept_buffers(problem).values()), 3)]
    for factor in (problem.a, problem.b):
        if _is_summed(factor):
            found.append(2 * moving_bytes(factor) + _PADDING_BYTES)  # type_a or type_b may have halved the addends
        elif factor.on_host.any() or not factor.type.holds(factor.stored):
            chunk = ceil_div(int(factor.distribution.sizes.max()), MOST_STEPS)
            found.append(4 * chunk * (factor.stored.size + factor.type.size))
    return max(found)


def moving_bytes(operand: Operand) -> int:
    """A bound for the buffers of a lone move in the most steps allowed: seven of a chunk each, some of them padded."""
    is_sum = operand.distribution.holding is Holding.ADDENDS
    size = addend_type(operand.stored).size if is_sum else operand.stored.size
    return 10 * size * ceil_div(prod(operand.distribution.shape), MOST_STEPS)


def _is_summed(factor: Operand) -> bool:
    return any(ref and ref.buffer.endswith(SUMMED) for ref in factor.refs)


def _packed_bytes(problem: Problem, tile: Shape) -> int:
    """Room to pack A, B and two arrays of sums for one of 4,096 boxes of the tile, on any device."""
    batch, sides, precision = prod(tile[:-3]), list(tile[-3:]), problem.precision
    for _ in range((MOST_STEPS // 8).bit_length() - 1):
        if batch > 1:
            batch = ceil_div(batch, 2)
        else:
            sides[sides.index(max(sides))] = ceil_div(max(sides), 2)
    m, n, k = (round_up(max(side, 1), _LONGEST_LINE) for side in sides)
    size = max(precision.accumulator.size, 8 if precision.sums.is_integer else 4)
    if problem.passes:
        size = precision.planes * size + 4 * max(each.code.channels for each in problem.passes)
    return max(batch, 1) * (m * k + k * n + 2 * m * n) * size
