"""The predicted time, traffic and memory of a schedule."""

from dataclasses import dataclass
from functools import singledispatch
from itertools import product
from math import prod, sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distgemm.cluster.machine import Machine
from distgemm.compiler.cost.moves import MoveCost, padded_elements
from distgemm.compiler.cost.products import CALL_SECONDS, product_seconds
from distgemm.compiler.schedule.schedule import OutputPlan, Schedule, Step, StepPlanner
from distgemm.compiler.target import Target
from distgemm.ir.buffers import BufferId, Use
from distgemm.layout.distribution import Counts, Distribution
from distgemm.layout.indices import Shape
from distgemm.problem.operands import Operand
from distgemm.problem.problem import Problem

# A collective's kernels take SMs from the product that runs beside them.
_OVERLAP_SLOWDOWN = 0.1
# Hidden moves are not free: they seldom reach their rates beside products. This much of their time counts against them.
MOVING_CHARGE = 0.05


@dataclass(frozen=True)
class Cost:
    seconds: float
    product_seconds: float
    transfer_seconds: float
    received: Counts
    workspace: Counts  # an upper bound for the moves' buffers; the engine's own come on top
    collectives: tuple[str, ...]

    @property
    def call_seconds(self) -> float:
        """The time that a caller sees."""
        return max(self.seconds, CALL_SECONDS)


class StageCost(NamedTuple):
    """What one move of one chunk takes, and how often it is made. Fields are numbers, or arrays of candidates."""

    times: Any
    transfer_seconds: Any
    upload_seconds: Any
    download_seconds: Any
    operations: Any
    transfers: Any  # how many of the operations go between ranks

    @property
    def seconds(self) -> Any:
        return self.transfer_seconds + self.upload_seconds + self.download_seconds


def stage_cost(cost: MoveCost, times: Any, fraction: Any = 1) -> StageCost:
    """`fraction` scales the cost's volumes, but not its latencies."""
    seconds = (
        cost.latency[kind] + fraction * cost.flow[kind] + fraction**0.5 * cost.fill[kind]
        for kind in ("transfer", "upload", "download")
    )
    return StageCost(times, *seconds, cost.operations, cost.transfers)  # type: ignore[call-arg]


@singledispatch
def tile_seconds(problem: Problem, machine: Machine, lengths: Counts) -> NDArray[np.float64]:
    """The time to multiply each of some tiles. `lengths` is indexed by axis, then tile."""
    return product_seconds(problem, machine, lengths)


class PipelineSeconds(NamedTuple):
    total: Any
    multiplying: Any  # the products alone
    moving: Any  # the moves alone


def pipeline_seconds(
    problem: Problem,
    machine: Machine,
    steps: Any,
    one_product: Any,
    tile_elements: Any,
    stages: list[StageCost],
    schedule: Schedule,
) -> PipelineSeconds:
    """The time of all steps. The last stage is D's."""
    # Every later k step reads and writes the sums once more. A GPU hides most of that behind its arithmetic.
    passes = (steps - stages[-1].times) * (0.3 if machine.has_device else 3)
    multiplying = steps * (one_product + machine.operation_latency)
    multiplying = multiplying + passes * tile_elements * problem.precision.sums.size / machine.memory_bandwidth
    transfers, uploads, downloads, operations, queued = (
        sum(each.times * each[field] for each in stages) for field in range(1, 6)
    )
    moving, launching = transfers + uploads + downloads, operations * machine.operation_latency
    if not schedule.overlap:
        # The host's time for a call is no part of the model, and that includes queueing one transfer.
        queueing = (queued - 1) * machine.transfer_overhead + one_product
        return PipelineSeconds(np.maximum(multiplying + moving + launching, queueing), multiplying, moving)

    # A chunk of an input can hide behind one product, and a chunk of D behind those of the next chunk.
    covers = [multiplying / steps] * (len(stages) - 1) + [0 if schedule.lone_output else multiplying / stages[-1].times]
    exposed = sum(
        each.seconds + (each.times - 1) * np.maximum(each.seconds - cover, 0) for each, cover in zip(stages, covers)
    )
    beside = multiplying + _OVERLAP_SLOWDOWN * np.minimum(multiplying * (1 - 1 / steps), transfers) + exposed
    # Uploads and downloads use the two directions of the link, but the same cores and memory.
    host = np.maximum(uploads, downloads) + np.minimum(uploads, downloads) / (1 if schedule.lone_output else 2)
    # Each operation on a side queue also costs the host an event and a wait.
    busiest = np.maximum(np.maximum(transfers + launching / 2, host), 3 * launching) + multiplying / steps
    # The products that need the last transfer wait until the host has queued them all, so small ones lose by overlap.
    queueing = queued * machine.transfer_overhead + multiplying / np.clip(queued, 1, steps)
    busiest = np.maximum(busiest, queueing)
    return PipelineSeconds(np.maximum(beside, busiest) + launching / steps, multiplying, moving)


def price(problem: Problem, schedule: Schedule, target: Target, exact: bool = False) -> Cost:
    """The first step stands for all of them, unless `exact`."""
    planner, stages = StepPlanner(problem, schedule, trims=exact), []
    total = snapshot_cost(planner, target)
    if not prod(problem.output_shape):
        return Cost(0.0, 0.0, 0.0, total.received, total.workspace, ())
    for operand in (*problem.factors, problem.d):
        uses = schedule.output_steps if operand is problem.d else schedule.fetches(operand)
        counts = (count if exact and axis in operand.axes else 1 for axis, count in enumerate(schedule.steps))
        chunks, cost = list(product(*map(range, counts))), MoveCost(target)
        for step in chunks:
            cost.include(chunk_cost(planner, operand, step, target, schedule.slots(uses, operand is problem.d)))
        total.include(cost, uses // len(chunks))
        stages.append(StageCost(uses, *(value / len(chunks) for value in stage_cost(cost, 1)[1:])))

    lengths = planner.tiles((0,) * len(schedule.steps)).lengths
    one_product, tile_elements = (
        (tile_seconds(problem, target.machine, lengths) * multiplied_shares(planner)).max(),
        lengths[problem.axes.outputs].prod(axis=0).max(),
    )
    seconds, multiplying, moving = map(
        float,
        pipeline_seconds(problem, target.machine, schedule.step_count, one_product, tile_elements, stages, schedule),
    )
    seconds += target.kept_seconds
    return Cost(seconds, multiplying, moving, total.received, total.workspace, tuple(total.collectives))


def multiplied_shares(planner: StepPlanner) -> Any:
    """For each rank, about what part of its tile is multiplied. Exact products take trimmed chunks whole."""
    problem, schedule, axes = planner.problem, planner.schedule, planner.problem.axes
    if not problem.triangle:
        return 1
    if problem.partial_sums.are_plain:
        rows, columns = schedule.tiles.axes[axes.m], schedule.tiles.axes[axes.n]
        return problem.triangle.shares(rows, columns, problem.extents[axes.m])
    if not planner.trims:
        return 1
    computed = sum(planner.computed(step).sizes for step in product(*map(range, schedule.steps[axes.outputs])))
    return computed / np.maximum(schedule.tiles.lengths[axes.outputs].prod(axis=0), 1)


def chunk_cost(planner: StepPlanner, operand: Operand, step: Step, target: Target, slots: int) -> MoveCost:
    if operand is planner.problem.d:
        return _output_cost(planner, planner.output_plan(step), target, slots)
    cost, move = MoveCost(target), planner.move(operand, step)
    cost.fetch(operand, move, slots)
    if operand.block_scale:
        scaled = move.delivery.wanted.sizes * getattr(planner.problem.precision, operand.name).size
        cost.hold(BufferId(Use.SCALED, operand.name), scaled)
        cost.copy(scaled)
    return cost


def snapshot_cost(planner: StepPlanner, target: Target) -> MoveCost:
    """The copies of inputs that the output would overwrite. No number of steps makes them smaller."""
    cost = MoveCost(target)
    for operand in planner.problem.inputs:
        if ranks := planner.snapshots(operand):
            copies = np.isin(np.arange(operand.distribution.ranks), list(ranks)) & ~operand.on_host
            cost.hold(BufferId(Use.SNAPSHOT, operand.name), operand.distribution.sizes * operand.stored.size * copies)
    return cost


def needs_sums_buffer(problem: Problem) -> bool:
    """Whether sums over several k steps cannot build up in the result's own place."""
    return problem.precision.sums is not problem.d.type or bool(problem.c_is_out) or not problem.partial_sums.are_plain


def _output_cost(planner: StepPlanner, plan: OutputPlan, target: Target, slots: int) -> MoveCost:
    problem, schedule, cost = planner.problem, planner.schedule, MoveCost(target)
    d, wanted = problem.d, plan.delivery.wanted
    moves_sums = bool(problem.k) and plan.moves_sums
    if moves_sums or (not schedule.has_whole_k(problem) and needs_sums_buffer(problem)):
        _add_sums_buffers(cost, problem, plan, slots)
    if moves_sums:
        _add_moves_of_sums(cost, problem, plan)
    operand_slots = schedule.slots(schedule.output_steps) if schedule.lone_output else slots
    for name, move in plan.operand_moves.items():
        cost.fetch(problem.output_operands[name], move, operand_slots)

    store: Distribution = wanted if problem.triangle else wanted.where(d.on_host, d.distribution)
    apart = ~store.offers_view(plan.finished)
    cost.hold(BufferId(Use.FINISHED, d.name), plan.finished.sizes * d.type.size * apart, slots)
    # A chunk woven from the slices of an input's owners is multiplied straight into D's stripes.
    is_direct = not moves_sums and schedule.has_whole_k(problem) and not problem.contraction
    is_striped = is_direct and schedule.step_count > 1 and not plan.delivery.routes
    cost.copy(plan.delivery.kept * d.type.size * (apart & (not is_striped)))
    cost.deliver(plan.delivery, d, d.type.size)
    cost.download(d, wanted, slots, plan.delivery.replication)
    if problem.triangle:
        cost.keep_other_triangle(d, plan.delivery, slots, planner.multiplies_in_place(plan))
    return cost


def _add_sums_buffers(cost: MoveCost, problem: Problem, plan: OutputPlan, slots: int) -> None:
    d, sums, whole_type = problem.d, problem.partial_sums, problem.precision.sums
    elements = padded_elements(plan.sums, plan.reduction.shares if plan.reduction else None)
    cost.hold(BufferId(Use.SUMS, d.name), elements * sums.type.size, slots * sums.planes)
    if not sums.are_plain:
        cost.hold(BufferId(Use.ROUNDED, d.name), plan.finished.sizes * whole_type.size, slots)
    if whole_type is not d.type or problem.extras or problem.epilog.scaled:
        cost.copy(plan.finished.sizes * (whole_type.size + d.type.size) // 2)


def _add_moves_of_sums(cost: MoveCost, problem: Problem, plan: OutputPlan) -> None:
    d, sums, whole_size = problem.d, problem.partial_sums, problem.precision.sums.size
    if plan.reduction:
        for plane in range(sums.planes):
            cost.reduce(plan.reduction, d, sums.wire.size, BufferId(Use.REDUCE, d.name, plane=plane))
    if plan.sums_route:
        cost.deliver(plan.sums_route, d, whole_size)
        cost.hold(BufferId(Use.ROUTED_SUMS, d.name), plan.finished.sizes * whole_size)


def lower_bound_elements(extents: Shape, ranks: int) -> float:
    """The fewest elements that some rank must receive, if each operand is stored once. Extents end with m, n and k.

    This is the bound of arXiv 2205.13407. Ranks go to the batch first, which is free.
    """
    batch, (z, y, x) = prod(extents[:-3]), sorted(extents[-3:])
    if not batch or not z or ranks <= batch:
        return 0.0
    p = ranks / batch
    if p <= x / y:
        touched = (x * y + x * z) / p + y * z
    elif p <= x * y / z**2:
        touched = 2 * sqrt(x * y * z * z / p) + x * y / p
    else:
        touched = 3 * (x * y * z / p) ** (2 / 3)
    return max(0.0, touched - (x * y + x * z + y * z) / p)
