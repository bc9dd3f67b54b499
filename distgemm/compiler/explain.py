"""A plan in figures and in words."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import singledispatch
from math import prod

from distgemm.backends.cuda.entries.emulated import LEAST_GAIN, MOST_GUARD_SHARE, SHORTEST_K, SHORTEST_SIDE
from distgemm.cluster.machine import Machine
from distgemm.compiler.cost.products import may_emulate
from distgemm.compiler.cost.schedules import Cost
from distgemm.compiler.schedule.schedule import Schedule
from distgemm.compiler.target import Target
from distgemm.ir.buffers import PACKED
from distgemm.ir.builder import LocalTile
from distgemm.ir.operations import Multiply
from distgemm.ir.program import Program
from distgemm.layout.indices import Region, intersect, lengths, volume
from distgemm.problem.elements import BLAS_TYPES
from distgemm.problem.operands import Operand
from distgemm.problem.problem import Problem
from distgemm.quantities import format_bytes, format_seconds


@dataclass(frozen=True)
class Stats:
    """Byte figures are the largest over the ranks."""

    split: dict[str, int]
    collectives: list[str]
    bytes_received: int
    peak_workspace_bytes: int
    kernel: str


def format_grid(counts: dict[str, int]) -> str:
    return " x ".join(f"{name} {count}" for name, count in counts.items() if count > 1) or "none"


def fact_lines(facts: dict[str, str], notes: Sequence[str]) -> list[str]:
    return [f"{name:<12} {text}" for name, text in facts.items()] + [f"{'note':<12} {note}" for note in notes]


def explain(
    problem: Problem,
    schedule: Schedule,
    cost: Cost,
    target: Target,
    stats: Stats,
    where: str,
    notes: Sequence[str],
    ranks_shown: int = 64,
) -> str:
    precision, extents = problem.precision, problem.axes.named(problem.extents)
    limit, steps = target.memory_limit + target.kept_bytes, f"{schedule.step_count}"
    if schedule.step_count > 1:
        manner = "transfers overlap products" if schedule.overlap else "one after another"
        steps += f" ({format_grid(problem.axes.named(schedule.steps))}), {manner}"
    facts = {"subscripts": problem.contraction.text} if problem.contraction else {}
    facts |= {
        "product": ", ".join(f"{name} = {extent}" for name, extent in extents.items()),
        "types": f"{precision.a} x {precision.b} -> {precision.d}, compute type "
        f"{stats.kernel if not problem.partial_sums.are_plain else precision.compute}",
        "ranks": f"{problem.ranks}, {where}",
        "grid": " x ".join(f"{name} {count}" for name, count in stats.split.items()),
        "steps": steps,
        "collectives": ", ".join(stats.collectives) or "none",
        "received": f"at most {format_bytes(stats.bytes_received)} a rank",
        "kernel": stats.kernel,
        "memory": f"{format_bytes(stats.peak_workspace_bytes)} of workspace, of {format_bytes(limit)}",
        "modelled": f"{format_seconds(cost.call_seconds)} on {target.machine.name}",
    }
    notes = [*notes, *method_notes(problem, schedule, target.machine)]
    lines = fact_lines(facts, notes)
    axes = _labels(problem) if problem.contraction else "(batch, rows, columns) of op(A), op(B), D"
    lines.append(f"\nShares, in elements of each rank's own array, with axes {axes}:")
    operands = [problem.a, problem.b, problem.d] if problem.k else [problem.d]
    wanted = [operand.wanted_by(schedule.tiles) for operand in operands]
    for rank in range(min(problem.ranks, ranks_shown)):
        tile = schedule.tiles.region(rank)
        if not volume(tile):
            lines.append(f"rank {rank}: no product")
            continue
        lines.append(
            f"rank {rank}: " + "  ".join(f"{name} {indices}" for name, indices in zip(problem.axes.labels, tile))
        )
        for operand, parts in zip(operands, wanted):
            letter = "D" if operand is problem.d else operand.name.upper()
            lines.append(f"  {letter}  {_share(operand, parts.region(rank), rank)}")
    if problem.ranks > ranks_shown:
        lines.append(f"... and {problem.ranks - ranks_shown} more ranks")
    return "\n".join(lines)


def _labels(problem: Problem) -> str:
    """The axes of A, B and D in a contraction."""
    axes, labels = problem.axes, problem.axes.labels
    outer, summed = labels[axes.outer], labels[axes.summed]
    orders = (*outer, labels[axes.m], *summed), (*outer, *summed, labels[axes.n]), labels[axes.outputs]
    return ", ".join(f"[{' '.join(order)}] of {name}" for order, name in zip(orders, "ABD"))


@singledispatch
def method_notes(problem: Problem, schedule: Schedule, machine: Machine) -> list[str]:
    """About how the sums are made. Native ones need a word only where emulation was in question."""
    _, m, n, k = problem.axes.by_group(schedule.largest_tile)
    if not (machine.has_device and problem.a.type in BLAS_TYPES and min(m, n) >= SHORTEST_SIDE and k >= SHORTEST_K):
        return []
    if not may_emulate(problem, machine):
        return ["no emulation: it needs a blocking call, compute_type and algo unset, and DISTGEMM_EMULATION not off"]
    return [
        f"emulation needs a priced gain of {LEAST_GAIN} times, and a guard that costs {MOST_GUARD_SHARE:.0%} at most"
    ]


def local_products(program: Program) -> list[str]:
    """What a rank's products have become after folding, packing and splitting."""
    products = Counter(each.operation.extents for each in program.instructions if isinstance(each.operation, Multiply))
    if not products:
        return []
    (*batch, m, n, k), count = products.most_common(1)[0]
    others = f", and {products.total() - count} of other sizes" * (len(products) > 1)
    buffer = program.buffers.get(PACKED.name)
    packed = f"; {format_bytes(buffer.nbytes)} go through packed tiles" if buffer else ""
    return [f"rank {program.rank} launches {count} product(s) of {prod(batch)} x ({m} x {n} x {k}){others}{packed}"]


def _share(operand: Operand, region: Region, rank: int) -> str:
    ref, own = operand.refs[rank], operand.distribution.region(rank)
    if ref and (share := LocalTile(ref, own).view(region)):
        return f"offset {share.view.offset}  shape {share.view.shape}  strides {share.view.strides}"
    local = volume(intersect(own, region))
    return f"shape {lengths(region)} in workspace; {local} of its {volume(region)} elements lie on this rank"
