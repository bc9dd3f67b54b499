"""A plan in figures and in words."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from distgemm.cluster.machine import Machine
from distgemm.compiler.cost.moves import Target
from distgemm.compiler.cost.schedules import Cost, product_seconds
from distgemm.compiler.memory import kept_buffers
from distgemm.compiler.schedule.schedule import Schedule, by_axis_name
from distgemm.ir.operations import Multiply
from distgemm.ir.program import LocalTile, Program
from distgemm.layout.indices import Region, intersect, lengths, volume
from distgemm.problem.operands import Operand
from distgemm.problem.options import ComputeType
from distgemm.problem.problem import Problem
from distgemm.quantities import format_bytes, format_seconds

# What the guard's rounds and waits are worth. One rank waits once, and has no sums to exchange.
_GUARD_OPERATIONS_ALONE, _GUARD_OPERATIONS = 25, 80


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
    precision, extents = problem.precision, by_axis_name(problem.extents)
    limit, steps = target.memory_limit + sum(kept_buffers(problem).values()), f"{schedule.step_count}"
    if schedule.step_count > 1:
        manner = "transfers overlap products" if schedule.overlap else "one after another"
        steps += f" ({format_grid(by_axis_name(schedule.steps))}), {manner}"
    facts = {
        "product": ", ".join(f"{name} = {extent}" for name, extent in extents.items()),
        "types": f"{precision.a} x {precision.b} -> {precision.d}, compute type "
        f"{'emulated' if precision.exactness else precision.compute}",
        "ranks": f"{problem.ranks}, {where}",
        "grid": " x ".join(f"{name} {count}" for name, count in stats.split.items()),
        "steps": steps,
        "collectives": ", ".join(stats.collectives) or "none",
        "received": f"at most {format_bytes(stats.bytes_received)} a rank",
        "kernel": stats.kernel,
        "memory": f"{format_bytes(stats.peak_workspace_bytes)} of workspace, of {format_bytes(limit)}",
        "modelled": f"{format_seconds(cost.seconds)} on {target.machine.name}",
    }
    notes = [*notes, *_about_emulation(problem, schedule, target.machine)]
    lines = [f"{name:<12} {text}" for name, text in facts.items()] + [f"{'note':<12} {note}" for note in notes]
    lines.append("\nShares, in elements of each rank's own array, with axes (batch, rows, columns) of op(A), op(B), D:")
    operands = [problem.a, problem.b, problem.d] if problem.extents[-1] else [problem.d]
    wanted = [operand.wanted_by(schedule.tiles) for operand in operands]
    for rank in range(min(problem.ranks, ranks_shown)):
        tile = schedule.tiles.region(rank)
        if not volume(tile):
            lines.append(f"rank {rank}: no product")
            continue
        names = ["batch"] * (len(tile) - 3) + ["m", "n", "k"]
        lines.append(f"rank {rank}: " + "  ".join(f"{name} {indices}" for name, indices in zip(names, tile)))
        for operand, parts in zip(operands, wanted):
            letter = "D" if operand is problem.d else operand.name.upper()
            lines.append(f"  {letter}  {_share(operand, parts.region(rank), rank)}")
    if problem.ranks > ranks_shown:
        lines.append(f"... and {problem.ranks - ranks_shown} more ranks")
    return "\n".join(lines)


def _about_emulation(problem: Problem, schedule: Schedule, machine: Machine) -> list[str]:
    precision, tiles = problem.precision, schedule.tiles.lengths
    if not precision.exactness:
        fell_back = problem.options.compute_type is ComputeType.EMULATED and 0 not in problem.extents
        return ["the guard chose a native product, for NaN, infinity or data of wide range"] * bool(fell_back)
    notes = [
        f"integers of {precision.exactness.width} bits, {len(problem.passes[0].code.moduli)} moduli, "
        f"{len(problem.passes)} pass(es); the guard chooses again for each call's data"
    ]
    native = replace(problem, precision=replace(precision, exactness=None))
    emulating, multiplying = (product_seconds(each, machine, tiles).max() for each in (problem, native))
    guarding = (_GUARD_OPERATIONS if problem.ranks > 1 else _GUARD_OPERATIONS_ALONE) * machine.operation_latency
    slowdown = (emulating + guarding) / (multiplying + machine.operation_latency)
    return notes + [f"a native product would be faster, about {slowdown:.1f} times by the model"] * bool(slowdown > 1)


def local_products(program: Program) -> list[str]:
    """What a rank's products have become after folding, packing and splitting."""
    products = Counter(each.operation.extents for each in program.instructions if isinstance(each.operation, Multiply))
    if not products:
        return []
    (*batch, m, n, k), count = products.most_common(1)[0]
    others = f", and {products.total() - count} of other sizes" * (len(products) > 1)
    packed = f"; {format_bytes(size)} go through packed tiles" if (size := program.buffers.get("packed")) else ""
    return [f"rank {program.rank} launches {count} product(s) of {prod(batch)} x ({m} x {n} x {k}){others}{packed}"]


def _share(operand: Operand, region: Region, rank: int) -> str:
    ref, own = operand.refs[rank], operand.distribution.region(rank)
    if ref and (share := LocalTile(ref, own).view(region)):
        return f"offset {share.view.offset}  shape {share.view.shape}  strides {share.view.strides}"
    local = volume(intersect(own, region))
    return f"shape {lengths(region)} in workspace; {local} of its {volume(region)} elements lie on this rank"
