"""The layout that costs least, for a new result whose caller names none. It is never Partial."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from math import prod

from distgemm.compiler.schedule.moves import divide
from distgemm.compiler.schedule.search import PricedSchedule, choose
from distgemm.compiler.schedule.stationary import stationary_schedule
from distgemm.compiler.target import Target
from distgemm.errors import ArgumentError, MemoryLimitError, UnsupportedError
from distgemm.layout.block_cyclic import Cyclic, cyclic
from distgemm.layout.distribution import Distribution, Holding
from distgemm.layout.indices import even_sizes, lengths
from distgemm.layout.layouts import Box, Layout, Root, Sharded
from distgemm.problem.call import Settings
from distgemm.problem.operands import Operand
from distgemm.problem.problem import Problem
from distgemm.problem.result import inherited_shards

Layouts = tuple[Layout, ...]  # each rank's
# Up to here an all-reduce takes about as long as a reduce-scatter, and spares the next product a move.
LARGEST_REPLICATED_BYTES = 64 << 10
_SLACK = 1.5  # predicted times within this factor count as equal, and the bytes moved decide
_TIE = 1.1


def cheapest_layouts(
    problem: Problem, settings: Settings, rebuilt: Callable[[Layouts], Problem], target: Target
) -> Layouts:
    """`problem` has the layout that follows its factors, and `rebuilt` gives it with another.

    Among layouts that cost the same, those of the factors win, so that a chain of products keeps its layout.
    """
    if _is_settled(problem, target):
        return problem.result.layouts
    priced: dict[Layouts, PricedSchedule] = {}

    def price(layouts: Layouts) -> None:
        if layouts not in priced:
            with suppress(ArgumentError, MemoryLimitError, UnsupportedError):
                priced[layouts] = choose(rebuilt(layouts), target)

    for layout in _candidates(problem, settings):
        price((layout,) * problem.ranks)
        if priced and not priced[_best(priced, target)].cost.received.any():
            return _best(priced, target)
    if not priced:  # compiling says why
        return problem.result.layouts
    for choice in list(priced.values()):
        if boxes := _where_computed(problem, choice):
            price(boxes)
    return _best(priced, target)


def _is_settled(problem: Problem, target: Target) -> bool:
    """Whether the choice needs no prices. A template repeats it for other sizes, under the same conditions."""
    d = problem.d
    if problem.ranks == 1 or not problem.result.shape or 0 in problem.result.shape:
        return True
    if d.distribution.holding is not Holding.REPLICAS:
        return stationary_schedule(problem, target, 1) is not None
    summed = range(len(problem.axes))[problem.axes.summed]
    cuts = [
        axis
        for each in (problem.a, problem.b)
        for axis, held in zip(each.axes, each.distribution.axes)
        if len(held.parts) > 1
    ]
    is_small = prod(d.distribution.shape) * d.type.size <= LARGEST_REPLICATED_BYTES
    return is_small and bool(cuts) and all(axis in summed for axis in cuts)


def _best(priced: dict[Layouts, PricedSchedule], target: Target) -> Layouts:
    """Of the fast ones, those that move the fewest bytes; of these, the first that no other clearly beats."""
    costs = {layouts: choice.cost for layouts, choice in priced.items()}
    limit = _SLACK * min(cost.seconds for cost in costs.values()) + 4 * target.machine.link_latency
    fewest = min(cost.received.max() for cost in costs.values() if cost.seconds <= limit)
    leanest = {layouts: cost.seconds for layouts, cost in costs.items() if cost.received.max() <= fewest}
    return next(layouts for layouts, seconds in leanest.items() if seconds <= _TIE * min(leanest.values()))


def _candidates(problem: Problem, settings: Settings) -> Iterator[Layout]:
    """Layouts like those of the factors, and then even shards."""
    shape, ranks = problem.result.shape, problem.ranks
    factors = (problem.a, settings.a_layout), (problem.b, settings.b_layout)
    grids = [_oriented(layout, factor) for factor, layout in factors if isinstance(layout, Cyclic)]
    yield from grids
    if len(grids) == 2:
        yield cyclic(grids[0]._sides[0], grids[1]._sides[1], grids[0].order)
    yield from (layout for _, layout in factors if isinstance(layout, Root))
    yield from inherited_shards([problem.a, problem.b], problem.result_axes)
    longest_first = sorted(range(len(shape)), key=lambda axis: (shape[axis] < ranks, axis > 0, -shape[axis]))
    for axis in longest_first[:3]:
        yield Sharded(axis, even_sizes(shape[axis], ranks))


def _oriented(layout: Cyclic, factor: Operand) -> Cyclic:
    """The layout with the factor's rows and columns, after any transpose, as the last two axes."""
    (rows, columns), (first, second) = layout._sides, factor.passed_axes[-2:]
    if first is not None and second is not None and first > second:
        return cyclic(columns, rows, "col" if layout.order == "row" else "row")
    return cyclic(rows, columns, layout.order)


def _where_computed(problem: Problem, choice: PricedSchedule) -> Layouts | None:
    """The boxes in which a schedule's sums are finished, if they are boxes."""
    d, shape = problem.d, problem.result.shape
    tiles = Distribution(problem.output_shape, choice.schedule.tiles.axes[problem.axes.outputs])
    shares = divide(tiles, None, d.order, d.type.size)
    pieces = shares.parts if shares else tiles
    if not all(part.is_interval for axis in pieces.axes for part in axis.parts):
        return None
    boxes = []
    for rank in range(problem.ranks):
        region = tuple(pieces.region(rank)[axis] for axis in problem.result_axes)
        extents = lengths(region) if pieces.sizes[rank] else (0,) * len(shape)
        boxes.append(Box(shape, [indices.first for indices in region], extents))
    return tuple(boxes)
