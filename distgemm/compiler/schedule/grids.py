"""The ways to lay the ranks over a product."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import permutations
from math import prod

import numpy as np

from distgemm.compiler.schedule.schedule import Schedule
from distgemm.layout.distribution import Axis, Counts, Distribution, Holding
from distgemm.layout.indices import EMPTY, IndexSet, Shape
from distgemm.problem.operands import Operand
from distgemm.problem.problem import Problem
from distgemm.quantities import ceil_div

_SHORTEST_DEALT = 32


@cache
def factorisations(number: int, count: int) -> list[Shape]:
    if count == 1:
        return [(number,)]
    divisors = [divisor for divisor in range(1, number + 1) if number % divisor == 0]
    return [(first, *rest) for first in divisors for rest in factorisations(number // first, count - 1)]


def rank_counts(ranks: int) -> list[int]:
    """How many ranks may work: a few less than all suit a prime number, and far fewer a tiny product."""
    return sorted({*range(max(1, ranks - 2), ranks + 1), *(1 << i for i in range(ranks.bit_length()))})


def grid_over_axes(grid: Sequence[int], problem: Problem) -> Shape:
    """A (batch, m, n, k) grid with each group's ranks dealt among its axes, the first ones first."""
    counts = [1] * len(problem.axes)
    for ranks, members in zip(grid, problem.axes.members.values()):

        def largest_tile(dealt: Shape, members: list[int] = members) -> tuple[int, Shape]:
            return prod(ceil_div(problem.extents[axis], count) for axis, count in zip(members, dealt)), dealt[::-1]

        for axis, count in zip(members, min(factorisations(ranks, len(members)), key=largest_tile)):
            counts[axis] = count
    return tuple(counts)


def fillings(grid: Shape, few: bool) -> list[tuple[int, ...]]:
    """Orders in which ranks can fill the grid, as its split axes from slowest to fastest."""
    split = tuple(axis for axis, count in enumerate(grid) if count > 1)
    return list(dict.fromkeys([split, split[::-1]] if few else permutations(split)))


def positions_by_node(grid: Shape, block: Shape, nodes: Counts) -> Counts:
    """Each rank's position in the grid, last axis fastest, if each node's ranks fill blocks of this shape."""
    sides = [(count // own, own) for count, own in zip(grid, block) if count > 1]
    cells = np.arange(prod(grid)).reshape([side for pair in sides for side in pair])
    by_block = cells.transpose([*range(0, cells.ndim, 2), *range(1, cells.ndim, 2)]).ravel()
    positions = np.full(len(nodes), cells.size)
    positions[np.argsort(nodes, kind="stable")[: cells.size]] = by_block
    return positions


def on_grid(
    problem: Problem, grid: Shape, filling: Sequence[int], granule: int, positions: Counts | None = None
) -> Schedule:
    """Ranks fill the grid in the order of their `positions`, or else of their numbers. Those beyond it are idle."""
    ranks, working = np.arange(problem.ranks) if positions is None else positions, prod(grid)
    places = dict(zip(filling, np.unravel_index(ranks % working, [grid[axis] for axis in filling] or [1])))
    axes = []
    for axis, count in enumerate(grid):
        parts = _cuts(problem, axis, count, granule if axis in problem.axes.matrix_axes else 1)
        keys: list[int] = np.where(ranks < working, places.get(axis, 0), count).tolist()
        axes.append(Axis.of(keys, (*parts, EMPTY).__getitem__))
    return Schedule(problem.axes, Distribution(problem.extents, axes), grid, (1,) * len(grid), granule)


def _cuts(problem: Problem, axis: int, count: int, granule: int) -> list[IndexSet]:
    """Near-equal parts, at the edges of an operand's pieces if those are about as even."""
    extent = problem.extents[axis]
    if problem.triangle and count > 1 and axis in (problem.axes.m, problem.axes.n):
        return _dealt(extent, count, granule)
    for operand in _largest_first(problem) if count > 1 else ():
        if axis in operand.axes and operand.distribution.is_grid:
            parts = [part for part in operand.distribution.axes[operand.axes.index(axis)].parts if part]
            if parts and len(parts) % count == 0 and all(part.is_interval for part in parts):
                width = len(parts) // count
                merged = [IndexSet.union(parts[i : i + width]) for i in range(0, len(parts), width)]
                if max(part.size for part in merged) <= 1.1 * extent / count + 1:
                    return merged
    return [IndexSet.span(0, extent).piece(index, count, granule) for index in range(count)]


def _dealt(extent: int, count: int, granule: int) -> list[IndexSet]:
    """Blocks dealt back and forth, which gives each part an equal share of a triangle, and of each chunk of it."""
    turns = 8 if extent >= 8 * count * _SHORTEST_DEALT else 2
    blocks = [IndexSet.span(0, extent).piece(index, turns * count, granule) for index in range(turns * count)]
    return [IndexSet.union(blocks[part :: 2 * count] + blocks[-1 - part :: -2 * count]) for part in range(count)]


def _largest_first(problem: Problem) -> list[Operand]:
    operands = [problem.a, problem.b, problem.d] if problem.k else [problem.d]
    return sorted(operands, key=lambda operand: -prod(operand.distribution.shape) * operand.type.size)


def keeping_largest(problem: Problem, granule: int) -> Schedule | None:
    """The schedule that moves none of the largest array, if that is a factor and is divided along the result's axes."""
    largest = _largest_first(problem)[0]
    if largest is problem.d or largest.distribution.holding is not Holding.PIECES or not largest.distribution.is_grid:
        return None
    schedule = next(anchored(problem, granule))
    return schedule if schedule.split["k"] == 1 and np.count_nonzero(schedule.tiles.sizes) > 1 else None


def anchored(problem: Problem, granule: int) -> Iterator[Schedule]:
    """For each operand that lies on a grid of ranks, the schedule that leaves it where it is."""
    for operand in _largest_first(problem):
        distribution = operand.distribution
        if distribution.holding is not Holding.PIECES or not distribution.is_grid:
            continue
        own = dict(zip(operand.axes, distribution.axes))
        grid, axes = [], []
        for number, extent in enumerate(problem.extents):
            axis = own.get(number) or Axis.same(IndexSet.span(0, extent), problem.ranks)
            grid.append(max(1, sum(map(bool, axis.parts))))
            axes.append(axis)
        tiles = Distribution(problem.extents, axes)
        cut = [number for number, axis in enumerate(axes) if len(axis.parts) > 1]
        # A rank that is empty only along a broadcast axis would get another rank's tile.
        cuts_broadcast = any(
            number is None and len(axis.parts) > 1 for number, axis in zip(operand.axes, distribution.axes)
        )
        if len(cut) == 1 and not cuts_broadcast:
            # Ranks with an empty stripe keep their place in the line, and with it their part of the result.
            grid[cut[0]] = problem.ranks
        else:
            tiles = tiles.only(distribution.sizes > 0)
        yield Schedule(problem.axes, tiles, tuple(grid), (1,) * len(grid), granule)
