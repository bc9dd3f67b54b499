"""The predicted time, traffic and memory of a schedule."""

from dataclasses import dataclass
from itertools import product
from math import prod, sqrt

import numpy as np

from distgemm.model.distribution import Counts, Distribution
from distgemm.model.indices import Shape
from distgemm.model.machine import Machine
from distgemm.model.operands import Operand
from distgemm.model.problem import Problem
from distgemm.partition.bills import Bill, Site, landing
from distgemm.partition.schedule import Conclusion, Schedule, Step, Stepper

# A collective's kernels take SMs from the product that runs beside them.
_OVERLAP_SLOWDOWN = 0.15
# Below about this many rows, columns or terms a kernel's tiles run half empty.
_HALF_RATE_EXTENT = {"cuda": 48, "cpu": 12}


@dataclass(frozen=True)
class Cost:
    seconds: float
    product_seconds: float
    transfer_seconds: float
    received: Counts
    workspace: Counts  # an upper bound for the moves' buffers; the engine's own come on top
    collectives: tuple[str, ...]


def product_seconds(problem: Problem, machine: Machine, lengths: Counts) -> float:
    """The time of the slowest of some local products. `lengths` is indexed by axis, then product."""
    extents = lengths.astype(float)
    batch, (m, n, k) = extents[:-3].prod(axis=0), extents[-3:]
    slack = _HALF_RATE_EXTENT[machine.backend]
    work = batch * (m + slack) * (n + slack) * (k + slack) * (8 if problem.precision.sums.is_complex else 2)
    nbytes = batch * m * n * problem.precision.d.size
    for operand in (problem.a, problem.b):
        nbytes += extents[[axis for axis in operand.axes if axis is not None]].prod(axis=0) * operand.type.size
    seconds = np.maximum(work / machine.gemm_rates[problem.precision.rate_key], nbytes / machine.memory_bandwidth)
    return float((seconds * (extents.prod(axis=0) > 0)).max())


def price(problem: Problem, schedule: Schedule, site: Site, exact: bool = False) -> Cost:
    """The first step stands for all of them, unless `exact`."""
    machine, stepper = site.machine, Stepper(problem, schedule)
    total, lead_in, lead_out = Bill(site), Bill(site), Bill(site)
    if not prod(problem.extents[:-1]):
        return Cost(0.0, 0.0, 0.0, total.received, total.workspace, ())

    def chunks(axes: tuple[int | None, ...]) -> list[Step]:
        return list(product(*(range(n if exact and i in axes else 1) for i, n in enumerate(schedule.steps))))

    for operand in problem.inputs:
        total.hold(f"{operand.name}.snapshot", _snapshot_bytes(stepper, operand))
    for operand in (problem.a, problem.b) if problem.extents[-1] else ():
        fetches, steps = schedule.fetches(operand), chunks(operand.axes)
        for step in steps:
            bill = Bill(site)
            bill.fetch(operand, stepper.move(operand, step), schedule.slots(fetches))
            total.include(bill, fetches // len(steps))
            lead_in.include(bill, not any(step))
    outputs, steps = prod(schedule.steps[:-1]), chunks(problem.d.axes)
    for step in steps:
        lead_out = _conclusion_bill(stepper, stepper.conclusion(step), site, schedule.slots(outputs))
        total.include(lead_out, outputs // len(steps))

    first_tiles = stepper.tiles((0,) * len(schedule.steps))
    multiplying = product_seconds(problem, machine, first_tiles.lengths) + machine.operation_latency
    multiplying *= schedule.step_count
    # Every later k step reads and writes the sums once more.
    sums_bytes = int(first_tiles.lengths[:-1].prod(axis=0).max()) * problem.precision.sums.size
    passes = 1 if machine.has_device else 3
    multiplying += (schedule.step_count - outputs) * passes * sums_bytes / machine.memory_bandwidth

    def moving(bill: Bill) -> float:
        return bill.transfer_seconds + bill.upload_seconds + bill.download_seconds

    launching = total.operations * machine.operation_latency
    if schedule.overlap:
        beside = multiplying + _OVERLAP_SLOWDOWN * min(multiplying, total.transfer_seconds)
        ends = moving(lead_in) + moving(lead_out)
        # Uploads and downloads use the two directions of the link, but the same copy threads.
        host = max(total.upload_seconds, total.download_seconds)
        host += min(total.upload_seconds, total.download_seconds) / 2
        one_product = multiplying / schedule.step_count
        # Each operation on a side queue also costs an event and a wait.
        busiest = max(total.transfer_seconds + launching / 2, host, 2 * launching) + one_product
        seconds = max(beside + ends, busiest) + launching / schedule.step_count
    else:
        seconds = multiplying + moving(total) + launching
    return Cost(seconds, multiplying, moving(total), total.received, total.workspace, tuple(total.collectives))


def _snapshot_bytes(stepper: Stepper, operand: Operand) -> Counts:
    ranks = set(operand.snapshots)
    if operand.name == "c" and stepper.is_partial and not stepper.c_stays:
        ranks |= stepper.problem.c_is_out
    copies = np.zeros(operand.distribution.ranks, bool)
    copies[list(ranks)] = True
    return operand.distribution.sizes * operand.stored.size * (copies & ~operand.on_host)


def _conclusion_bill(stepper: Stepper, plan: Conclusion, site: Site, slots: int) -> Bill:
    problem, bill = stepper.problem, Bill(site)
    d, precision, wanted = problem.d, problem.precision, plan.delivery.wanted
    travels = bool(problem.extents[-1] and (plan.fold or plan.carry))
    if travels or (stepper.schedule.steps[-1] > 1 and (precision.sums is not d.type or problem.c_is_out)):
        elements = landing(plan.sums, plan.fold.sharing if plan.fold else None)
        bill.hold("out.sums", elements * precision.sums.size, slots)
        if precision.sums is not d.type or problem.extras or problem.epilogue.scaled:
            bill.copy(plan.finished.sizes * (precision.sums.size + d.type.size) // 2)
    if travels and plan.fold:
        bill.fold(plan.fold, d, precision.wire.size, "out.fold")
    if travels and plan.carry:
        bill.deliver(plan.carry, d, precision.sums.size)
        bill.hold("out.carried", plan.finished.sizes * precision.sums.size)
    for name, move in plan.extras.items():
        bill.fetch(problem.extras[name], move, slots)

    store: Distribution = wanted.where(d.on_host, d.distribution)
    apart = ~store.offers_view(plan.finished)
    bill.hold("out.finished", plan.finished.sizes * d.type.size * apart, slots)
    bill.copy(plan.delivery.kept * d.type.size * apart)
    bill.deliver(plan.delivery, d, d.type.size)
    bill.download(d, wanted, slots, plan.delivery.spread)
    return bill


def lower_bound_elements(extents: Shape, ranks: int) -> float:
    """The fewest elements that some rank must receive, if each operand is stored once.

    This is the bound of Al Daas and others (arXiv 2205.13407). Ranks go to the batch first, which is free.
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
