"""Which tile of the product each rank multiplies at each step, and the moves that follow from that."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod

import numpy as np

from distgemm.compiler.schedule.moves import Delivery, Move, Reduction, plan_delivery, plan_move, plan_reduction
from distgemm.layout.distribution import Axis, Distribution, Holding, Mask
from distgemm.layout.indices import IndexSet, Shape, whole
from distgemm.problem.axes import Axes
from distgemm.problem.operands import Operand
from distgemm.problem.precision import addend_type
from distgemm.problem.problem import Problem

Step = tuple[int, ...]  # a chunk number for each axis of the product


@dataclass(frozen=True)
class Schedule:
    axes: Axes
    tiles: Distribution  # of the product's index space, over all steps
    grid: Shape  # ranks along each axis
    steps: Shape  # chunks along each axis; k runs fastest
    granule: int  # matrix axes are cut at multiples of this where they can be
    overlap: bool = False  # whether the next step's transfers run beside this step's product
    lone_output: bool = False  # D's chunk has no second buffer: its way out is not hidden, but it can be larger
    is_stationary: bool = False  # the closed form, which no search has chosen

    @property
    def split(self) -> dict[str, int]:
        return self.axes.named(self.grid)

    @property
    def step_count(self) -> int:
        return prod(self.steps)

    @property
    def largest_tile(self) -> Shape:
        return tuple(self.tiles.lengths.max(axis=1).tolist())

    @property
    def output_steps(self) -> int:
        """The number of D's chunks."""
        return prod(self.steps[self.axes.outputs])

    def has_whole_k(self, problem: Problem) -> bool:
        """Whether each step multiplies a rank's sums in one operation. An exact one takes one summed axis."""
        steps = self.steps[self.axes.summed]
        return max(steps) == 1 and (len(steps) == 1 or problem.partial_sums.are_plain)

    def is_first_of_k(self, step: Step) -> bool:
        return not any(step[self.axes.summed])

    def is_last_of_k(self, step: Step) -> bool:
        return all(index + 1 == count for index, count in zip(step[self.axes.summed], self.steps[self.axes.summed]))

    def each_step(self) -> Iterator[Step]:
        return product(*map(range, self.steps))

    def fetches(self, operand: Operand) -> int:
        """How often the operand's chunk changes: a chunk stays while only other, faster axes advance."""
        stepped = [axis for axis in operand.axes if axis is not None and self.steps[axis] > 1]
        return prod(self.steps[: max(stepped) + 1]) if stepped else 1

    def slots(self, uses: int, is_output: bool = False) -> int:
        """Overlap needs a second buffer for whatever changes."""
        return 2 if self.overlap and uses > 1 and not (is_output and self.lone_output) else 1


@dataclass(frozen=True)
class OutputPlan:
    """What becomes of one chunk of D's sums after its last k step."""

    sums: Distribution
    reduction: Reduction | None
    sums_route: Delivery | None  # takes whole sums to the ranks that hold C and D, to finish them there
    finished: Distribution  # where the epilog is applied
    operand_moves: dict[str, Move]  # of the problem's output operands
    delivery: Delivery

    @property
    def moves_sums(self) -> bool:
        return bool(self.reduction or self.sums_route)


def move_operand(operand: Operand, source: Distribution, wanted: Distribution) -> Move:
    sum_size = addend_type(operand.stored).size if source.holding is Holding.ADDENDS else 0
    return plan_move(source, wanted, operand.order, operand.type.size, sum_size)


class StepPlanner:
    """The moves of a schedule's steps. Each distinct one is planned once."""

    def __init__(self, problem: Problem, schedule: Schedule, trims: bool = True) -> None:
        """Unless `trims`, a chunk of D keeps what lies outside a triangle, so that any chunk stands for all."""
        self.problem, self.schedule, self.trims = problem, schedule, problem.triangle if trims else None
        self._chunks: dict[tuple[int, int], Axis] = {}
        self._moves: dict[tuple[str, Step], Move] = {}
        self.is_partial = problem.d.distribution.holding is Holding.ADDENDS
        outputs = Distribution(problem.output_shape, schedule.tiles.axes[problem.axes.outputs])
        self.leads: Mask = outputs.groups == np.arange(problem.ranks)
        # With a pure k split every rank's addend of D covers its addend of C, so C need not move.
        c = problem.extras.get("c")
        self.covers_result = bool((outputs.sizes == prod(outputs.shape)).all())
        self.c_stays = bool(c and self.is_partial and self.covers_result and c.distribution.holding is Holding.ADDENDS)

    def snapshots(self, operand: Operand) -> frozenset[int]:
        """The ranks that must copy their piece before the output overwrites it."""
        # An addend of D is written without regard to the rank's addend of C, unless that stays in place.
        is_clobbered = operand.name == "c" and self.is_partial and not self.c_stays
        return operand.snapshots | self.problem.c_is_out if is_clobbered else operand.snapshots

    def _chunk(self, axis: int, index: int) -> Axis:
        count, tiles = self.schedule.steps[axis], self.schedule.tiles.axes[axis]
        if count == 1:
            return tiles
        if (axis, index) not in self._chunks:
            granule = self.schedule.granule if axis in self.problem.axes.matrix_axes else 1
            owners = self._owners(axis)

            def chunk(indices: IndexSet) -> IndexSet:
                # A slice from every owner keeps an all-gather an all-gather, and likewise a reduce-scatter.
                owned = [part for owner in owners if (part := indices & owner)]
                if len(owned) < 2 or max(part.size for part in owned) < count:
                    return indices.piece(index, count, granule)
                return IndexSet.union(part.piece(index, count, granule) for part in owned)

            self._chunks[axis, index] = tiles.map(chunk)
        return self._chunks[axis, index]

    def _owners(self, axis: int) -> tuple[IndexSet, ...]:
        """The intervals into which an operand's layout cuts the axis, if more finely than the grid does."""
        problem = self.problem
        if problem.triangle and axis == problem.axes.m:
            return ()  # a chunk of neighbouring rows leaves out the most columns
        # The parts of an empty factor need not cover the axis.
        for operand in (problem.d, problem.a, problem.b) if problem.k else (problem.d,):
            if axis in operand.axes:
                parts = operand.distribution.axes[operand.axes.index(axis)].parts
                is_finer = len(parts) > len(self.schedule.tiles.axes[axis].parts)
                if is_finer and all(part.is_interval for part in parts) and operand.distribution.is_grid:
                    return parts
        return ()

    def tiles(self, step: Step, only: tuple[int | None, ...] | None = None) -> Distribution:
        """Each rank's tile. Axes outside `only` keep their length over all steps."""
        axes = [
            self._chunk(axis, index) if only is None or axis in only else self.schedule.tiles.axes[axis]
            for axis, index in enumerate(step)
        ]
        return Distribution(self.problem.extents[: len(step)], axes)

    def computed(self, step: Step) -> Distribution:
        """Each rank's tile, less the rows and columns of the chunk of D that lie outside a triangle."""
        tiles, outputs = self.tiles(step), self.problem.axes.outputs
        if not self.trims:
            return tiles
        kept = self.trims.hull(self.tiles(step[outputs]).hull)
        return tiles.within((*kept, *whole(tiles.shape[len(kept) :])))

    def each_step(self) -> Iterator[Step]:
        """Those that have something of D to compute."""
        steps, outputs = self.schedule.each_step(), self.problem.axes.outputs
        return (step for step in steps if not self.trims or self.computed(step[outputs]).sizes.any())

    def multiplies_in_place(self, plan: OutputPlan) -> bool:
        """Whether one native product gives each rank its whole part of a chunk of D, and nothing moves after it."""
        is_final = not (plan.moves_sums or plan.delivery.routes or plan.delivery.replication)
        problem = self.problem
        return is_final and bool(problem.k) and problem.partial_sums.are_plain and self.schedule.has_whole_k(problem)

    @staticmethod
    def chunk_of(operand: Operand, step: Step) -> Step:
        return tuple(index if axis in operand.axes else 0 for axis, index in enumerate(step))

    def move(self, operand: Operand, step: Step) -> Move:
        key = operand.name, self.chunk_of(operand, step)
        if key not in self._moves:
            wanted = operand.wanted_by(self.tiles(step, operand.axes))
            self._moves[key] = move_operand(operand, operand.distribution, wanted)
        return self._moves[key]

    def output_plan(self, step: Step) -> OutputPlan:
        d, partial_sums = self.problem.d, self.problem.partial_sums
        sums = self.computed(step[self.problem.axes.outputs])
        if self.is_partial:
            in_place = Delivery(sums, sums, None, sums)
            return OutputPlan(sums, None, None, sums, self._operand_moves(sums), in_place)

        wanted = d.distribution.within(sums.hull)
        wire_size = partial_sums.wire.size
        reduction = plan_reduction(sums, wanted, d.order, wire_size, partial_sums.planes * wire_size <= d.type.size)
        finished, sums_route = reduction.result if reduction else sums, None
        delivery = plan_delivery(finished, wanted, d.order, d.type.size)
        if delivery.routes and self._c_lies_with_d(wanted):
            sums_route, finished = delivery, wanted
            delivery = Delivery(wanted, wanted, None, wanted)
        return OutputPlan(sums, reduction, sums_route, finished, self._operand_moves(finished), delivery)

    def _c_lies_with_d(self, wanted: Distribution) -> bool:
        """Whether moving the sums alone costs less than moving C to them and the result back."""
        problem, c = self.problem, self.problem.extras.get("c")
        if not c or not problem.k or not (c.distribution.holding is wanted.holding is Holding.PIECES):
            return False
        lighter = problem.precision.sums.size < c.type.size + problem.d.type.size and problem.partial_sums.are_plain
        return lighter and bool(((c.distribution & wanted).sizes == wanted.sizes).all())

    def _operand_moves(self, finished: Distribution) -> dict[str, Move]:
        moves = {}
        for name, operand in self.problem.output_operands.items():
            source, where = operand.distribution, finished
            if name == "c" and self.c_stays:
                source = source.holding_as(Holding.REPLICAS)
            elif self.is_partial and name in ("c", "bias"):
                where = finished.only(self.leads)
            moves[name] = move_operand(operand, source, operand.wanted_by(where))
        return moves
