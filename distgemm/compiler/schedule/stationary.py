"""The schedule in closed form: each rank multiplies the pieces that it holds, in one step, and no input moves.

Effort follows a product's size and never its history, or its bits would change between calls. So whether the search
is skipped depends on nothing but the problem and the machine.
"""

from collections.abc import Iterable

from distgemm.cluster.machine import Machine
from distgemm.compiler.schedule.schedule import Schedule
from distgemm.compiler.target import Target
from distgemm.layout.distribution import Axis, Distribution, Holding
from distgemm.layout.indices import IndexSet, Shape
from distgemm.problem.operands import Operand
from distgemm.problem.problem import Problem
from distgemm.problem.refs import Ref

_LONGEST_UNSEARCHED_SECONDS = 0.02  # a longer product repays a search for better balance
_LARGEST_UNHIDDEN_BYTES = 4 << 20  # on a GPU, a larger all-reduce or trip to the host may be worth overlapping


def stationary_schedule(problem: Problem, target: Target, granule: int) -> Schedule | None:
    """None unless the operands lie so, and the product is one that a search could not improve by much."""
    axes, operands = problem.axes, [*problem.inputs, *problem.unread, problem.d]
    if 0 in problem.extents or not problem.partial_sums.are_plain:
        return None
    pieces = zip(*(each.refs for each in operands if each.on_host.any()))
    if not all(map(has_little_on_host, pieces)):
        return None
    tiles = [Axis.same(IndexSet.span(0, extent), problem.ranks) for extent in problem.extents]
    grid, cut = [1] * len(axes), _only_cut([problem.a, problem.b])
    if problem.ranks > 1:
        if cut is None or not all(_lies_along(each, *cut, each is problem.d) for each in operands):
            return None
        tiles[cut[0]], grid[cut[0]] = cut[1], problem.ranks
    steps = (1,) * len(axes)
    schedule = Schedule(axes, Distribution(problem.extents, tiles), tuple(grid), steps, granule, is_stationary=True)
    if problem.grid not in (None, axes.by_group(grid)):
        return None
    shapes = map(axes.by_group, set(map(tuple, schedule.tiles.lengths.T.tolist())))
    is_small = problem.ranks == 1 or all(is_too_small_to_search(problem, target.machine, each) for each in shapes)
    return schedule if is_small and schedule.tiles.sizes.all() else None


def has_little_on_host(pieces: Iterable[Ref | None]) -> bool:
    """For one rank's pieces of the operands."""
    return sum([ref.nbytes for ref in pieces if ref and ref.on_host]) <= _LARGEST_UNHIDDEN_BYTES


def is_too_small_to_search(problem: Problem, machine: Machine, tile: Shape) -> bool:
    """For one rank's tile of (batch, m, n, k) among several. The problem's own extents play no part."""
    batch, m, n, k = tile
    precision = problem.precision
    flops = batch * m * n * k * (8 if precision.sums.is_complex else 2)
    if flops > _LONGEST_UNSEARCHED_SECONDS * machine.gemm_rates[precision.rate_key]:
        return False
    if problem.d.distribution.holding is not Holding.REPLICAS:
        return True
    # The result is all-reduced, which must cost less than gathering the factors would.
    can_hide = machine.has_device and batch * m * n * precision.wire.size > _LARGEST_UNHIDDEN_BYTES
    return m * n <= k * (m + n) and not can_hide


def _only_cut(factors: list[Operand]) -> tuple[int, Axis] | None:
    """The product's axis along which a factor is divided among the ranks, and how."""
    for factor in factors:
        for number, axis in zip(factor.axes, factor.distribution.axes):
            if number is not None and len(axis.parts) > 1:
                return number, axis
    return None


def _lies_along(operand: Operand, number: int, cut: Axis, is_result: bool) -> bool:
    """Whether the operand is cut just so, or is whole on every rank because it lacks that axis."""
    distribution = operand.distribution
    if number not in operand.axes:
        return distribution.holding is Holding.REPLICAS or (is_result and distribution.holding is Holding.ADDENDS)
    return all(
        axis.parts == cut.parts and bool((axis.choice == cut.choice).all()) if own == number else len(axis.parts) == 1
        for own, axis in zip(operand.axes, distribution.axes)
    )
