"""The search for the fastest schedule that fits in memory."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from math import prod
from typing import NamedTuple

import numpy as np

from distgemm.compiler.cost.grids import node_blocks, rough_seconds
from distgemm.compiler.cost.schedules import MOVING_CHARGE, Cost, price
from distgemm.compiler.memory import MOST_STEPS, move_budget, need_of
from distgemm.compiler.schedule import grids
from distgemm.compiler.schedule.schedule import Schedule
from distgemm.compiler.schedule.stationary import stationary_schedule
from distgemm.compiler.schedule.step_counts import StepEstimates
from distgemm.compiler.target import Target
from distgemm.errors import MemoryLimitError, UnsupportedError
from distgemm.layout.distribution import Holding
from distgemm.layout.indices import Shape
from distgemm.problem.problem import Problem

_GUESSES = 12  # at step counts, each with a budget corrected by the last one's real price
_TENSOR_TILE = 256
_WORTHWHILE = 0.98  # a more elaborate schedule has to win by this factor
# Links are shared with other jobs, so this much of a schedule's time on them counts against it once more.
_TRAFFIC_CHARGE = 0.3
# Stripes that the caller cut unevenly are respected up to this imbalance, rather than sent around.
_FORGIVEN_IMBALANCE = 4
_ROW_CHUNKS = 2, 4, 8, 16
_ABOUT_AS_FAST = 1.1  # of a triangle's schedules within this factor, the one that moves least is taken


class PricedSchedule(NamedTuple):
    schedule: Schedule
    cost: Cost

    @property
    def memory(self) -> int:
        return int(self.cost.workspace.max())


def choose(problem: Problem, target: Target) -> PricedSchedule:
    """The best schedule whose buffers fit the budget for moves, priced exactly."""
    budget = move_budget(problem, target)
    choice = _fastest(problem, target, budget)
    return _in_row_chunks(problem, choice, target, budget) if problem.triangle else choice


def _in_row_chunks(problem: Problem, choice: PricedSchedule, target: Target, budget: int) -> PricedSchedule:
    """A triangle's schedule with more steps along m, since a chunk of rows leaves out the columns beyond it.

    The search goes by one step for all, and cannot see that gain.
    """
    schedule, m = choice.schedule, problem.axes.m
    if not (choice.cost.received.any() or problem.d.on_host.any()) and problem.partial_sums.are_plain:
        return choice
    found = [choice]
    for count in _ROW_CHUNKS:
        steps = (*schedule.steps[:m], count, *schedule.steps[m + 1 :])
        if schedule.steps[m] < count <= schedule.largest_tile[m] and prod(steps) <= 2 * _ROW_CHUNKS[-1]:
            for overlap in {schedule.overlap, target.machine.has_device}:
                stepped = replace(schedule, steps=steps, overlap=overlap, is_stationary=False)
                found.append(PricedSchedule(stepped, price(problem, stepped, target, exact=True)))
    fitting = [each for each in found if each.memory <= budget]
    bar = _ABOUT_AS_FAST * min(each.cost.seconds for each in fitting)
    close = (each for each in fitting if each.cost.seconds <= bar)
    return min(close, key=lambda each: (int(each.cost.received.max()), each.cost.seconds))


def _fastest(problem: Problem, target: Target, budget: int) -> PricedSchedule:
    search = _Search(problem, target, budget)
    if stationary := stationary_schedule(problem, target, search.granule):
        closed_form = PricedSchedule(stationary, price(problem, stationary, target))
        if closed_form.memory <= budget:
            return closed_form
    starts = search.starts()
    while True:
        schedule, cost = best = search.best(starts)
        if best.memory > budget:
            raise _refusal(problem, best, target)
        exact = PricedSchedule(
            schedule, price(problem, schedule, target, exact=True) if schedule.step_count > 1 else cost
        )
        if exact.memory <= budget:
            return exact
        if not 0 < best.memory <= search.budget:  # a lower budget would find nothing leaner
            raise _refusal(problem, exact, target)
        # A later step is larger than the first, by which the search went.
        search.budget = best.memory * budget // exact.memory


def alternatives(problem: Problem, target: Target) -> list[PricedSchedule]:
    """For each promising grid its best schedule that fits, and also that of one step. Prices are not exact."""
    search, found = _Search(problem, target, move_budget(problem, target)), []
    starts: dict[Shape, PricedSchedule] = {}
    for start in search.starts():
        starts.setdefault(start.schedule.grid, start)
    for start in list(starts.values())[: 3 if search.is_large else 6]:
        best = search.best([start])
        found += [best] if best is start else [best, start]
    return [each for each in found if each.memory <= search.budget]


def refusal(problem: Problem, target: Target) -> MemoryLimitError:
    """The error for a limit that is known to be too low."""
    search = _Search(problem, target, 0)
    return _refusal(problem, search.best(search.starts()), target)


def _refusal(problem: Problem, leanest: PricedSchedule, target: Target) -> MemoryLimitError:
    return need_of(problem, leanest.schedule.largest_tile, target).refusal(leanest.memory)


class _Search:
    def __init__(self, problem: Problem, target: Target, budget: int) -> None:
        self.problem, self.target, self.budget = problem, target, budget
        self.granule = _TENSOR_TILE if target.machine.has_device else 1
        self.is_large = problem.ranks > 64

    def _priced(self, schedule: Schedule) -> PricedSchedule:
        return PricedSchedule(schedule, price(self.problem, schedule, self.target))

    def starts(self) -> list[PricedSchedule]:
        """One-step schedules, the most promising first."""
        problem = self.problem
        if problem.contraction and (kept := grids.keeping_largest(problem, self.granule)) and _is_countable(kept):
            return [self._priced(kept)]
        anchored = list(grids.anchored(problem, self.granule)) if problem.ranks > 1 else []
        if problem.grid:
            anchored = [each for each in anchored if tuple(each.split.values()) == problem.grid]
            shapes = [grids.grid_over_axes(problem.grid, problem)]
        else:
            shapes = self._promising_grids()
        choices = [*map(self._priced, filter(_is_countable, anchored))]
        for choice in choices:
            if choice.schedule.split["batch"] > 1 and not choice.cost.received.any():
                return [choice]
        blocks = node_blocks(problem, self.target, np.array(shapes).T).T.tolist()
        for number, (grid, block) in enumerate(zip(shapes, blocks)):
            placements = self._placements(grid, tuple(block), by_node_only=self.is_large and number >= 2)
            choices += map(self._priced, filter(_is_countable, placements))
        if not choices:
            raise UnsupportedError(
                f"a product of extents {problem.axes.by_group(problem.extents)} (batch, m, n, k) leaves a rank 2**63 "
                "or more terms to multiply; split it over more ranks"
            )
        return self._in_order(choices)

    def _in_order(self, choices: list[PricedSchedule]) -> list[PricedSchedule]:
        """By score. Across nodes, two others are put first, since only the first few are refined."""
        ranked = sorted(choices, key=self._score)
        if not self.target.nodes.any():
            return ranked
        # The network's price is the least certain, so of those that are about as fast, one that moves least leads.
        bar = self._score(ranked[0]) / _WORTHWHILE
        close = [ranked[0], *takewhile(lambda each: self._score(each) <= bar, ranked[1:])]
        leaders = [min(close, key=lambda each: int(each.cost.received.max()))]
        # Collectives alone can be cut into more steps than routes can, and so hide better.
        leaders += [each for each in ranked if "send_recv" not in each.cost.collectives][:1]
        return list({id(each): each for each in (*leaders, *ranked)}.values())

    def _placements(self, grid: Shape, block: Shape, by_node_only: bool) -> list[Schedule]:
        """The grid filled in the order of the ranks, which may suit the layouts, and filled node by node."""
        problem, nodes, fillings = self.problem, self.target.nodes, grids.fillings(grid, few=self.is_large)
        in_order = [] if by_node_only and nodes.any() else fillings
        schedules = [grids.on_grid(problem, grid, filling, self.granule) for filling in in_order]
        if nodes.any():
            positions = grids.positions_by_node(grid, block, nodes)
            by_node = grids.on_grid(problem, grid, fillings[0], self.granule, positions)
            if not any(_share_tiles_alike(by_node, each) for each in schedules):
                schedules.append(by_node)
        return schedules

    def _promising_grids(self) -> list[Shape]:
        problem = self.problem
        candidates = {
            grids.grid_over_axes(grid, problem)
            for working in grids.rank_counts(problem.ranks)
            for grid in grids.factorisations(working, 4)
            if all(count <= max(extent, 1) for count, extent in zip(grid, problem.axes.by_group(problem.extents)))
        }
        listed = sorted(candidates, key=lambda grid: grid[::-1])
        # Rounding must not decide between grids that are equally fast.
        seconds = rough_seconds(problem, self.target, np.array(listed).T).astype(np.float32)
        ranked = [listed[index] for index in np.argsort(seconds, kind="stable")]
        lines = [grid for grid in ranked if max(grid) == problem.ranks or prod(grid) == 1]
        return list(dict.fromkeys(ranked[: 5 if self.is_large else 6] + lines[: 1 if self.is_large else None]))

    def _score(self, choice: PricedSchedule) -> float:
        """The predicted time, with a charge for traffic and a discount for moving neither A nor B."""
        tiles, cost = choice.schedule.tiles, choice.cost
        traffic = int(cost.received.max()) / self.target.machine.link_bandwidth
        score = cost.seconds + MOVING_CHARGE * cost.transfer_seconds + _TRAFFIC_CHARGE * traffic
        if prod(choice.schedule.grid) == 1 or not tiles.sizes.any():
            return score
        for operand in (self.problem.a, self.problem.b):
            held = operand.distribution
            if held.holding is not Holding.PIECES or not held.offers_view(operand.wanted_by(tiles)).all():
                return score
        imbalance = min(tiles.sizes.max() / tiles.sizes.mean(dtype=float), _FORGIVEN_IMBALANCE)
        return score - cost.product_seconds * (1 - 1 / float(imbalance))

    def best(self, starts: list[PricedSchedule]) -> PricedSchedule:
        """The fastest refinement that fits, or else the one that needs least."""
        fitting: PricedSchedule | None = None
        leanest = min(starts, key=lambda choice: choice.memory)
        for number, start in enumerate(starts):
            if fitting and number >= (2 if self.is_large else 5 + self.target.nodes.any()):
                break
            # Overlap can at best hide the shorter of the products and the transfers.
            hidden = min(start.cost.product_seconds, start.cost.transfer_seconds) * self.target.machine.has_device
            if fitting and self._score(start) - hidden > _WORTHWHILE * self._score(fitting):
                continue
            for choice in self._refinements(start):
                if choice.memory > self.budget:
                    leanest = min(leanest, choice, key=lambda each: each.memory)
                elif not fitting or self._score(choice) < _WORTHWHILE * self._score(fitting):
                    fitting = choice
            if not fitting and number >= 7:
                break
        return fitting or leanest

    def _refinements(self, start: PricedSchedule) -> Iterator[PricedSchedule]:
        """The one-step schedule, and priced guesses at those with more steps that fit or overlap."""
        yield start
        machine, cost = self.target.machine, start.cost
        may_overlap = (
            machine.has_device and min(cost.product_seconds, cost.transfer_seconds) > 8 * machine.operation_latency
        )
        if start.memory <= self.budget and not may_overlap:
            return
        shortage = max(1.0, start.memory / max(self.budget, 1))
        estimates = StepEstimates(self.problem, start.schedule, self.target, min(MOST_STEPS, int(256 * shortage**2)))
        budget, priced = float(self.budget), dict[int, PricedSchedule]()
        for _ in range(_GUESSES):
            guesses = estimates.fastest(budget, 1 if self.is_large else 3)
            for index in set(guesses) - set(priced):
                priced[index] = self._priced(estimates.schedule(index))
                yield priced[index]
            first, estimate = priced[guesses[0]], estimates.memory[guesses[0]]
            if first.memory <= self.budget or estimate > budget:
                return
            budget = 0.99 * estimate * self.budget / first.memory
        yield self._priced(estimates.schedule(estimates.fastest(0, 1)[0]))


def _share_tiles_alike(one: Schedule, other: Schedule) -> bool:
    """Whether the same ranks have the same indices as each other, along every axis."""
    return all(np.array_equal(x.choice, y.choice) for x, y in zip(one.tiles.axes, other.tiles.axes))


def _is_countable(schedule: Schedule) -> bool:
    """Volumes are 64-bit, and a tile whose volume wrapped would pass for an empty one."""
    return prod(schedule.largest_tile) < 1 << 63
