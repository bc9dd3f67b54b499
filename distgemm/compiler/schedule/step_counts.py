"""The choice of how many steps to take along each axis.

Pricing a schedule is too slow to try every combination. So the costs of the one-step schedule are scaled to
all combinations at once, and only the most promising are priced. Arrays here have one entry for each combination.
"""

from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distgemm.compiler.cost.schedules import (
    MOVING_CHARGE,
    StageCost,
    chunk_cost,
    multiplied_shares,
    needs_sums_buffer,
    pipeline_seconds,
    snapshot_cost,
    stage_cost,
    tile_seconds,
)
from distgemm.compiler.schedule.schedule import Schedule, StepPlanner
from distgemm.compiler.target import Target
from distgemm.ir.buffers import Use
from distgemm.layout.distribution import Counts
from distgemm.problem.axes import Axes
from distgemm.problem.operands import Operand
from distgemm.problem.problem import Problem
from distgemm.quantities import ceil_div

_LADDER = sorted({*range(1, 7), *(base << shift for shift in range(14) for base in (4, 6)), 10, 20, 40, 80})
_Figures = NDArray[np.float64]


def _ladder(length: int, most: int) -> list[int]:
    """The step counts that are tried along one axis."""
    return [count for count in _LADDER if count < min(length, most)] + [max(1, min(length, most))]


def _group_counts(lengths: list[int], most: int) -> list[list[int]]:
    """Step counts for a group's axes, of which each is cut only when those before it are cut to single indices."""
    found, exhausted = [], list[int]()
    for axis, length in enumerate(lengths):
        counts = _ladder(length, most // max(1, prod(exhausted)))[bool(axis) :]
        found += [[*exhausted, count, *[1] * (len(lengths) - 1 - axis)] for count in counts]
        exhausted.append(max(1, length))
    return found


def _combinations(axes: Axes, lengths: list[int], most: int) -> Counts:
    """All step counts that make at most `most` steps, indexed by axis, then combination."""
    steps = np.ones((len(axes), 1), np.int64)
    for members in axes.members.values():
        counts = np.array(_group_counts([lengths[axis] for axis in members], most), np.int64)
        kept, added = np.nonzero(steps.prod(axis=0)[:, None] * counts.prod(axis=1) <= most)
        steps = steps[:, kept]
        steps[members] = counts[added].T
    return steps


class _Stage(NamedTuple):
    """The moves of one operand."""

    cost: StageCost
    buffer_bytes: _Figures
    second_buffer_bytes: _Figures  # that overlap adds


class StepEstimates:
    """Estimated time and memory of one grid under every combination of step counts, with and without overlap."""

    def __init__(self, problem: Problem, start: Schedule, target: Target, most: int) -> None:
        self._problem, self._start, self._target = problem, start, target
        self._planner, self._tile = StepPlanner(problem, start, trims=False), start.tiles.lengths.max(axis=1)
        self._steps = _combinations(problem.axes, self._tile.tolist(), most)
        self._lengths = ceil_div(self._tile[:, None], self._steps)
        self._one_product = tile_seconds(problem, target.machine, self._lengths) * np.max(
            multiplied_shares(self._planner)
        )
        self._modes = [start]
        if target.machine.has_device:
            self._modes += replace(start, overlap=True), replace(start, overlap=True, lone_output=True)

        stages = [self._stage(operand) for operand in (*problem.factors, problem.d)]
        # These three are indexed by mode, then combination, and flattened.
        self.seconds = np.concatenate([self._seconds(mode, stages) for mode in self._modes])
        self.memory = np.concatenate([self._memory(mode, stages) for mode in self._modes])
        self._ranking = self.seconds * np.tile(1 + self._doubts(), len(self._modes))

    def _stage(self, operand: Operand) -> _Stage:
        """The one-step cost of the operand's move, scaled to the size of its chunk."""
        problem, first_step = self._problem, (0,) * len(self._tile)
        axes = [axis for axis in operand.axes if axis is not None]
        fraction = (self._lengths / np.maximum(self._tile, 1)[:, None])[axes].prod(axis=0)
        uses = self._fetches(axes)
        one, two = (chunk_cost(self._planner, operand, first_step, self._target, slots) for slots in (1, 2))
        first, second = one.workspace.max(), two.workspace.max() - one.workspace.max()
        if operand is problem.d and not one.holds(Use.SUMS) and needs_sums_buffer(problem):
            elements, sums = prod(self._tile[problem.axes.outputs].tolist()), problem.partial_sums
            cuts_k = self._steps[problem.axes.summed].prod(axis=0) > 1
            extra = cuts_k * elements * sums.type.size * sums.planes
            first, second = first + extra, second + extra
        return _Stage(stage_cost(one, uses, fraction), first * fraction, second * (uses > 1) * fraction)

    def _fetches(self, axes: list[int]) -> Counts:
        """`Schedule.fetches` for an operand with these axes."""
        uses = np.ones(self._steps.shape[1], np.int64)
        for axis in sorted(axes):
            uses = np.where(self._steps[axis] > 1, self._steps[: axis + 1].prod(axis=0), uses)
        return uses

    def _seconds(self, mode: Schedule, stages: list[_Stage]) -> Any:
        problem, machine = self._problem, self._target.machine
        elements, costs = self._lengths[problem.axes.outputs].prod(axis=0), [stage.cost for stage in stages]
        times = pipeline_seconds(problem, machine, self._steps.prod(axis=0), self._one_product, elements, costs, mode)
        return times.total + MOVING_CHARGE * times.moving

    def _memory(self, mode: Schedule, stages: list[_Stage]) -> Any:
        doubled = [] if not mode.overlap else stages[:-1] if mode.lone_output else stages
        snapshots = float(snapshot_cost(self._planner, self._target).workspace.max())
        return snapshots + sum(each.buffer_bytes for each in stages) + sum(each.second_buffer_bytes for each in doubled)

    def _doubts(self) -> Any:
        """Of two that are about as fast, the one with fewer steps, longer runs and whole tiles is the safer guess."""
        problem, steps = self._problem, self._steps
        fastest_axes = [each.axes[each.order[-1]] for each in (*problem.factors, problem.d)]
        shortened_runs = sum(steps[axis] > 1 for axis in fastest_axes if axis is not None)
        ragged_tiles = sum(
            (steps[axis] > 1) & (self._tile[axis] % (steps[axis] * self._start.granule) > 0)
            for axis in (problem.axes.m, problem.axes.n)
        )
        doubts = 0.002 * (np.log2(steps.prod(axis=0)) + shortened_runs)
        return doubts + 0.02 * ragged_tiles * self._target.machine.has_device

    def schedule(self, index: int) -> Schedule:
        mode, combination = divmod(index, self._steps.shape[1])
        steps = tuple(self._steps[:, combination].tolist())
        return replace(self._modes[mode if prod(steps) > 1 else 0], steps=steps)

    def fastest(self, budget: float, count: int) -> list[int]:
        """The fastest candidates within the budget that cut different sets of axes, or else the leanest."""
        fitting = np.flatnonzero(self.memory <= budget)
        if not len(fitting):
            return [int(self.memory.argmin())]
        ranked = fitting[np.argsort(self._ranking[fitting])]
        cut_axes = (1 << np.arange(len(self._steps))) @ (self._steps[:, ranked % self._steps.shape[1]] > 1)
        firsts = ranked[np.sort(np.unique(cut_axes, return_index=True)[1])[:count]]
        return [int(index) for index in firsts if self.seconds[index] < 1.3 * self.seconds[firsts[0]]]
