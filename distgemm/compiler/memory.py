"""How the memory limit is found and divided, and the limit that a refusal names.

A program's peak is read off its buffers. The search, which lowers nothing, goes by `MoveCost`'s bound on them.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from distgemm.backends.kernel_list import default_workspace
from distgemm.compiler.target import Target
from distgemm.errors import MemoryLimitError
from distgemm.layout.distribution import Holding
from distgemm.layout.indices import Shape
from distgemm.problem.call import ArraySpec
from distgemm.problem.operands import Operand
from distgemm.problem.options import MatmulOptions
from distgemm.problem.precision import addend_type
from distgemm.problem.problem import Problem
from distgemm.quantities import ceil_div, format_bytes, round_up

MOST_STEPS = 1 << 15  # beyond this, planning and launching would outlast the product
PADDING_BYTES = 64 << 10  # of a move's collectives, and of the alignment of its buffers
_LONGEST_LINE = 16  # no device pads a packed tile's extents to a multiple of more


def free_limit(available: Sequence[int], new_arrays: Sequence[ArraySpec | None], has_device: bool) -> int:
    """The least that a rank's free memory leaves beside its new result."""

    def taken(spec: ArraySpec | None) -> int:
        return spec.nbytes if spec and (spec.device is not None) == has_device else 0

    # A result that does not fit is reported when it is allocated, in its own terms.
    return min(max(room - taken(spec), room // 16) for room, spec in zip(available, new_arrays))


def kernel_allowance(options: MatmulOptions, target: Target, default: int | None = None) -> int:
    """The workspace that kernels are offered."""
    asked = options.max_workspace_bytes
    if asked is None:
        asked = default or default_workspace(target.machine)
    return min(asked, target.memory_limit // 8)


def move_budget(problem: Problem, target: Target) -> int:
    """The part of the limit that moves may take. The rest is kept for the kernels' workspace and packed tiles."""
    limit = target.memory_limit
    return limit - min(limit // 4, kernel_allowance(problem.options, target) + problem.packing_reserve)


class MemoryNeed(NamedTuple):
    """What a job takes beside the buffers of its moves.

    Planning stops at the first stage that does not fit, and the later ones are then unknown. So a refusal adds up a
    bound for every stage, each at well under the most steps allowed. A smaller limit may work too.
    """

    target: Target
    reserve: int = PADDING_BYTES

    def refusal(self, buffers: int) -> MemoryLimitError:
        """`buffers` is the bytes of the moves, which get at least three quarters of a limit."""
        kept, limit = self.target.kept_bytes, self.target.memory_limit + self.target.kept_bytes
        need = max(kept + ceil_div(buffers * 4, 3), limit) + self.reserve
        return MemoryLimitError(
            f"the smallest workable step needs {need} bytes ({format_bytes(need)}) of workspace on a rank, with an "
            f"ample reserve for packing, but the limit is {limit} bytes ({format_bytes(limit)}); raise memory_limit, "
            "free some memory, or use more ranks"
        )


def need_of(problem: Problem, tile: Shape, target: Target) -> MemoryNeed:
    """`tile` is the largest that a rank multiplies, over all steps. Packing is sure of an eighth of the limit."""
    return MemoryNeed(target, 8 * _packed_bytes(problem, tile) + target.kept_margin)


def moving_bytes(operand: Operand) -> int:
    """A bound for the buffers of a lone move in the most steps allowed: seven of a chunk each, some of them padded."""
    is_sum = operand.distribution.holding is Holding.ADDENDS
    size = addend_type(operand.stored).size if is_sum else operand.stored.size
    return 10 * size * ceil_div(prod(operand.distribution.shape), MOST_STEPS)


def _packed_bytes(problem: Problem, tile: Shape) -> int:
    """Room to pack A, B and two arrays of sums for one of 4,096 boxes of the tile, on any device."""
    batch, *sides = problem.axes.by_group(tile)
    for _ in range((MOST_STEPS // 8).bit_length() - 1):
        if batch > 1:
            batch = ceil_div(batch, 2)
        else:
            sides[sides.index(max(sides))] = ceil_div(max(sides), 2)
    m, n, k = (round_up(max(side, 1), _LONGEST_LINE) for side in sides)
    return max(batch, 1) * (m * k + k * n + 2 * m * n) * problem.packed_element_bytes
