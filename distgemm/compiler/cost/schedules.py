"""The predicted time, traffic and memory of a schedule."""

from dataclasses import dataclass
from itertools import product
from math import prod, sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distgemm.cluster.machine import Machine
from distgemm.compiler.cost.moves import MoveCost, Target, landing
from distgemm.compiler.schedule.schedule import OutputPlan, Schedule, Step, Stepper
from distgemm.layout.distribution import Counts, Distribution
from distgemm.layout.indices import Shape
from distgemm.problem.operands import Operand
from distgemm.problem.problem import Problem

# A collective's kernels take SMs from the product that runs beside them.
_OVERLAP_SLOWDOWN = 0.1
# Hidden moves are not free: they seldom reach their rates beside products. This much of their time counts against them.
MOVING_CHARGE = 0.05
# At about this many rows, columns or terms a kernel runs at half its rate.
_HALF_RATE_EXTENT = {"cuda": 48, "cpu": 12}
# The memory traffic that making a residue is worth. NumPy takes several passes over it.
_RESIDUE_BYTES = {"cuda": 2, "cpu": 64}


@dataclass(frozen=True)
class Cost:
    seconds: float
    product_seconds: float
    transfer_seconds: float
    received: Counts
    workspace: Counts  # an upper bound for the moves' buffers; the engine's own come on top
    collectives: tuple[str, ...]


class StageCost(NamedTuple):
    """What one move of one chunk takes, and how often it is made. Fields are numbers, or arrays of candidates."""

    times: Any
    transfer_seconds: Any
    upload_seconds: Any
    download_seconds: Any
    operations: Any

    @property
    def seconds(self) -> Any:
        return self.transfer_seconds + self.upload_seconds + self.download_seconds


def stage_cost(cost: MoveCost, times: Any, fraction: Any = 1) -> StageCost:
    """`fraction` scales the cost's volumes, but not its latencies."""
    seconds = (cost.latency[kind] + fraction * cost.flow[kind] for kind in ("transfer", "upload", "download"))
    return StageCost(times, *seconds, cost.operations)  # type: ignore[call-arg]


def product_seconds(problem: Problem, machine: Machine, lengths: Counts) -> NDArray[np.float64]:
    """The times of some local products. `lengths` is indexed by axis, then product."""
    extents = lengths.astype(float)
    batch, (m, n, k) = extents[:-3].prod(axis=0), extents[-3:]
    slack = _HALF_RATE_EXTENT[machine.backend]
    precision, terms = problem.precision, batch * (m + slack) * (n + slack) * (k + slack)
    a, b = (extents[[axis for axis in x.axes if axis is not None]].prod(axis=0) for x in (problem.a, problem.b))
    nbytes = a * problem.a.type.size + b * problem.b.type.size + batch * m * n * precision.d.size
    if problem.passes:
        # Residues and their sums are written and read again, and nothing hides that.
        rate = machine.gemm_rates["int8" if machine.has_device else "float32"]
        residues = _RESIDUE_BYTES[machine.backend] * (a + b + 2 * batch * m * n)
        channels = sum(each.code.channels for each in problem.passes)
        traffic = channels * residues + len(problem.passes) * nbytes
        seconds = channels * 2 * terms / rate + traffic / machine.memory_bandwidth
    else:
        work = terms * (8 if precision.sums.is_complex else 2)
        seconds = np.maximum(work / machine.gemm_rates[precision.rate_key], nbytes / machine.memory_bandwidth)
    return np.where(extents.prod(axis=0) > 0, seconds, 0)


def pipeline_seconds(
    problem: Problem,
    machine: Machine,
    steps: Any,
    one_product: Any,
    tile_elements: Any,
    stages: list[StageCost],
    schedule: Schedule,
) -> tuple[Any, Any, Any]:
    """The time of all steps, of their products alone, and of their moves alone. The last effort is D's."""
    # Every later k step reads and writes the sums once more. A GPU hides most of that behind its arithmetic.
    passes = (steps - stages[-1].times) * (0.3 if machine.has_device else 3)
    multiplying = steps * (one_product + machine.operation_latency)
    multiplying = multiplying + passes * tile_elements * problem.precision.sums.size / machine.memory_bandwidth
    transfers, uploads, downloads, operations = (
        sum(each.times * each[field] for each in stages) for field in range(1, 5)
    )
    moving, launching = transfers + uploads + downloads, operations * machine.operation_latency
    if not schedule.overlap:
        return multiplying + moving + launching, multiplying, moving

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
    return np.maximum(beside, busiest) + launching / steps, multiplying, moving


def price(problem: Problem, schedule: Schedule, target: Target, exact: bool = False) -> Cost:
    """The first step stands for all of them, unless `exact`."""
    stepper, stages = Stepper(problem, schedule), []
    total = snapshot_cost(stepper, target)
    if not prod(problem.extents[:-1]):
        return Cost(0.0, 0.0, 0.0, total.received, total.workspace, ())
    for operand in moved_operands(problem):
        uses = prod(schedule.steps[:-1]) if operand is problem.d else schedule.fetches(operand)
        counts = (count if exact and axis in operand.axes else 1 for axis, count in enumerate(schedule.steps))
        chunks, cost = list(product(*map(range, counts))), MoveCost(target)
        for step in chunks:
            cost.include(chunk_cost(stepper, operand, step, target, schedule.slots(uses, operand is problem.d)))
        total.include(cost, uses // len(chunks))
        stages.append(StageCost(uses, *(value / len(chunks) for value in stage_cost(cost, 1)[1:])))

    lengths = stepper.tiles((0,) * len(schedule.steps)).lengths
    one_product, tile_elements = (
        product_seconds(problem, target.machine, lengths).max(),
        lengths[:-1].prod(axis=0).max(),
    )
    seconds, multiplying, moving = map(
        float,
        pipeline_seconds(problem, target.machine, schedule.step_count, one_product, tile_elements, stages, schedule),
    )
    return Cost(seconds, multiplying, moving, total.received, total.workspace, tuple(total.collectives))


def moved_operands(problem: Problem) -> list[Operand]:
    return [problem.a, problem.b, *problem.norms, problem.d] if problem.extents[-1] else [problem.d]


def chunk_cost(stepper: Stepper, operand: Operand, step: Step, target: Target, slots: int) -> MoveCost:
    if operand is stepper.problem.d:
        return _output_cost(stepper, stepper.output_plan(step), target, slots)
    cost = MoveCost(target)
    cost.fetch(operand, stepper.move(operand, step), slots)
    return cost


def snapshot_cost(stepper: Stepper, target: Target) -> MoveCost:
    """The copies of inputs that the output would overwrite. No number of steps makes them smaller."""
    cost = MoveCost(target)
    for operand in stepper.problem.inputs:
        if ranks := stepper.snapshots(operand):
            copies = np.isin(np.arange(operand.distribution.ranks), list(ranks)) & ~operand.on_host
            cost.hold(f"{operand.name}.snapshot", operand.distribution.sizes * operand.stored.size * copies)
    return cost


def needs_sums_buffer(problem: Problem) -> bool:
    """Whether sums over several k steps cannot build up in the result's own place."""
    return problem.precision.sums is not problem.d.type or bool(problem.c_is_out or problem.precision.exactness)


def _output_cost(stepper: Stepper, plan: OutputPlan, target: Target, slots: int) -> MoveCost:
    problem, cost = stepper.problem, MoveCost(target)
    d, precision, wanted = problem.d, problem.precision, plan.delivery.wanted
    travels = bool(problem.extents[-1] and (plan.fold or plan.carry))
    if travels or (stepper.schedule.steps[-1] > 1 and needs_sums_buffer(problem)):
        elements = landing(plan.sums, plan.fold.sharing if plan.fold else None)
        cost.hold("out.sums", elements * precision.accumulator.size, slots * precision.planes)
        if precision.exactness:
            cost.hold("out.rounded", plan.finished.sizes * precision.sums.size, slots)
        if precision.sums is not d.type or problem.extras or problem.epilog.scaled:
            cost.copy(plan.finished.sizes * (precision.sums.size + d.type.size) // 2)
    if travels and plan.fold:
        for plane in range(precision.planes):
            cost.fold(plan.fold, d, precision.carrier.size, f"out.fold{plane}")
    if travels and plan.carry:
        cost.deliver(plan.carry, d, precision.sums.size)
        cost.hold("out.carried", plan.finished.sizes * precision.sums.size)
    for name, move in plan.extras.items():
        cost.fetch(
            problem.finishers[name],
            move,
            stepper.schedule.slots(prod(stepper.schedule.steps[:-1])) if stepper.schedule.lone_output else slots,
        )

    store: Distribution = wanted.where(d.on_host, d.distribution)
    apart = ~store.offers_view(plan.finished)
    cost.hold("out.finished", plan.finished.sizes * d.type.size * apart, slots)
    # A chunk woven from the slices of an input's owners is multiplied straight into D's stripes.
    is_striped = (
        not travels and stepper.schedule.steps[-1] == 1 < stepper.schedule.step_count and not plan.delivery.routes
    )
    cost.copy(plan.delivery.kept * d.type.size * (apart & (not is_striped)))
    cost.deliver(plan.delivery, d, d.type.size)
    cost.download(d, wanted, slots, plan.delivery.spread)
    return cost


def lower_bound_elements(extents: Shape, ranks: int) -> float:
    """The fewest elements that some rank must receive, if each operand is stored once.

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
