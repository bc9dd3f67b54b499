"""How many steps to take along each axis.

Pricing a schedule is too slow to try every combination. So the costs of the one-step schedule are scaled to
all combinations at once, and only the most promising are priced.
"""

from dataclasses import replace
from math import prod

import numpy as np

from distgemm.compiler.cost.moves import Target
from distgemm.compiler.cost.schedules import (
    MOVING_CHARGE,
    chunk_cost,
    moved_operands,
    needs_sums_buffer,
    pipeline_seconds,
    product_seconds,
    snapshot_cost,
    stage_cost,
)
from distgemm.compiler.schedule.schedule import Schedule, Stepper
from distgemm.layout.distribution import Counts
from distgemm.problem.problem import Problem
from distgemm.quantities import ceil_div

_LADDER = sorted({*range(1, 7), *(base << shift for shift in range(14) for base in (4, 6)), 10, 20, 40, 80})


def _ladder(length: int, most: int) -> list[int]:
    return [count for count in _LADDER if count < min(length, most)] + [max(1, min(length, most))]


def _combinations(lengths: list[int], most: int) -> Counts:
    """Indexed by axis, then candidate. A batch axis is cut only when those before it are cut to single matrices."""
    batches, done = [], list[int]()
    for axis, length in enumerate(lengths[:-3]):
        counts = _ladder(length, most // max(1, prod(done)))[bool(axis) :]
        batches += [[*done, count, *[1] * (len(lengths) - 4 - axis)] for count in counts]
        done.append(max(1, length))
    steps = np.array(batches, np.int64).T
    for length in lengths[-3:]:
        counts_now = np.array(_ladder(length, most))
        kept, added = np.nonzero(steps.prod(axis=0)[:, None] * counts_now <= most)
        steps = np.vstack([steps[:, kept], counts_now[added]])
    return steps


class StepEstimates:
    """Estimated time and memory of one grid under every combination of step counts, with and without overlap."""

    def __init__(self, problem: Problem, start: Schedule, target: Target, most: int) -> None:
        machine, stepper = target.machine, Stepper(problem, start)
        tile = start.tiles.lengths.max(axis=1)
        steps = _combinations(tile.tolist(), most)
        lengths = ceil_div(tile[:, None], steps)
        fractions, stages = lengths / np.maximum(tile, 1)[:, None], []
        shortens_runs = np.zeros(steps.shape[1])
        single = double = float(snapshot_cost(stepper, target).workspace.max())
        for operand in moved_operands(problem):
            axes = [axis for axis in operand.axes if axis is not None]
            fraction, uses = fractions[axes].prod(axis=0), np.ones(steps.shape[1], np.int64)
            for axis in sorted(axes):
                uses = np.where(steps[axis] > 1, steps[: axis + 1].prod(axis=0), uses)
            one, two = (chunk_cost(stepper, operand, (0,) * len(tile), target, slots) for slots in (1, 2))
            held, spare = one.workspace.max(), two.workspace.max() - one.workspace.max()
            if operand is problem.d and "out.sums" not in one.buffers and needs_sums_buffer(problem):
                precision = problem.precision
                sums = (steps[-1] > 1) * prod(tile[:-1].tolist()) * precision.accumulator.size * precision.planes
                held, spare = held + sums, spare + sums
            single, lone = single + held * fraction, double + held * fraction
            double = lone + spare * (uses > 1) * fraction
            stages.append(stage_cost(one, uses, fraction))
            if (fastest := operand.axes[operand.order[-1]]) is not None:
                shortens_runs = shortens_runs + (steps[fastest] > 1)

        figures = (steps.prod(axis=0), product_seconds(problem, machine, lengths), lengths[:-1].prod(axis=0), stages)
        modes = [start, replace(start, overlap=True), replace(start, overlap=True, lone_output=True)]
        self._modes = modes = modes if machine.has_device else modes[:1]
        self._steps = np.tile(steps, len(modes))
        times = [pipeline_seconds(problem, machine, *figures, mode) for mode in modes]
        self.seconds = np.concatenate([total + MOVING_CHARGE * moving for total, _, moving in times])
        # Of two that are about as fast, the one with fewer steps, longer runs and whole tiles is the safer guess.
        ragged = ((steps[-3:-1] > 1) & (tile[-3:-1, None] % (steps[-3:-1] * start.granule) > 0)).sum(axis=0)
        doubts = 0.002 * (np.log2(steps.prod(axis=0)) + shortens_runs) + 0.02 * ragged * machine.has_device
        self._ranking = self.seconds * np.tile(1 + doubts, len(modes))
        self.memory = np.concatenate([single, double, lone][: len(modes)])

    def schedule(self, index: int) -> Schedule:
        steps = tuple(self._steps[:, index].tolist())
        mode = index * len(self._modes) // len(self.seconds)
        return replace(self._modes[mode if prod(steps) > 1 else 0], steps=steps)

    def fastest(self, budget: float, count: int) -> list[int]:
        """The fastest candidates within the budget that cut different sets of axes, or else the leanest."""
        fitting = np.flatnonzero(self.memory <= budget)
        if not len(fitting):
            return [int(self.memory.argmin())]
        ranked = fitting[np.argsort(self._ranking[fitting])]
        kinds = (1 << np.arange(len(self._steps))) @ (self._steps[:, ranked] > 1)
        firsts = ranked[np.sort(np.unique(kinds, return_index=True)[1])[:count]]
        return [int(index) for index in firsts if self.seconds[index] < 1.3 * self.seconds[firsts[0]]]
