"""A product planned and priced from its description alone, with no MPI and no GPU."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from distgemm.cluster.machine import Machine, emulates_by_default
from distgemm.compiler import pipeline
from distgemm.compiler.cost.moves import MoveCost
from distgemm.compiler.cost.schedules import Cost, lower_bound_elements
from distgemm.compiler.explain import Stats, explain
from distgemm.compiler.lower.redistribution import choose_chunk, redistribution_cost
from distgemm.compiler.schedule.search import PricedSchedule, choose
from distgemm.compiler.target import Target
from distgemm.errors import UnsupportedError
from distgemm.layout.distribution import Distribution
from distgemm.layout.indices import Shape
from distgemm.layout.layouts import Root
from distgemm.layout.view import View
from distgemm.problem.axes import axis_names
from distgemm.problem.call import ROLES, ArraySpec, ByRole, Call, ScalarKinds, Settings
from distgemm.problem.descriptor import MATRIX_AXES
from distgemm.problem.elements import ElementType
from distgemm.problem.operands import about
from distgemm.problem.options import transposes
from distgemm.problem.problem import Problem
from distgemm.problem.product import build_problem
from distgemm.problem.redistribution import Redistribution
from distgemm.quantities import format_bytes

_MOST_PARTS = 1 << 15  # planning takes time in proportion to them
_MESSAGES_LOWERED = 2048  # beyond about this many over all ranks, the bound on memory stands in for the programs


@dataclass(frozen=True)
class DryRun:
    problem: Problem
    choice: PricedSchedule
    target: Target
    stats: Stats
    notes: list[str]
    operand_bytes: int  # of the busiest rank, in the memory where it multiplies

    @property
    def fits(self) -> bool:
        return self.operand_bytes + self.stats.peak_workspace_bytes <= self.target.machine.memory_bytes

    @property
    def lower_bound_bytes(self) -> int:
        size = min(operand.type.size for operand in (self.problem.a, self.problem.b, self.problem.d))
        return int(lower_bound_elements(self.problem.axes.by_group(self.problem.extents), self.problem.ranks) * size)

    def explain(self, ranks_shown: int) -> str:
        where = f"{self.target.machine.backend} back end, {self.target.machine.ranks_per_node} to a node, dry run"
        return explain(self.problem, *self.choice, self.target, self.stats, where, self.notes, ranks_shown)


def distribution_of(role: str, shape: Shape, settings: Settings, ranks: int) -> Distribution:
    """Where an array of this global shape, as passed, lies under its layout."""
    rows, columns = MATRIX_AXES.get(role, ("m", "n"))
    transposed = role in "ab" and transposes(settings.options, role)
    with about(role):
        layout = settings.layout(role)._numbered(
            len(shape), axis_names(rows, columns, len(shape), transposed, len(shape) > 2)
        )
        return layout._distribute(shape, [layout] * ranks)


def imagined_calls(
    arrays: Mapping[str, tuple[Shape, ElementType]],
    settings: Settings,
    scalars: ScalarKinds,
    ranks: int,
    on_device: bool,
) -> list[Call]:
    """The calls of ranks that hold dense, row-major pieces of arrays with these global shapes and types."""
    specs: dict[str, list[ArraySpec | None]] = {role: [None] * ranks for role in ROLES}
    for role, (shape, type_) in arrays.items():
        distribution = distribution_of(role, shape, settings, ranks)
        if (parts := max(len(axis.parts) for axis in distribution.axes)) > _MOST_PARTS:
            raise UnsupportedError(
                f"{role} is cut into {parts} parts along one axis, and a dry run takes at most {_MOST_PARTS}; "
                "cut it along two axes, or plan for fewer ranks"
            )
        pieces = list(map(tuple, distribution.lengths.T.tolist()))
        device, layout = 0 if on_device else None, settings.layout(role)
        by_shape = {piece: ArraySpec(type_.name, type_.size, View.dense(piece), device=device) for piece in set(pieces)}
        holders = [layout.rank] if isinstance(layout, Root) else range(ranks)
        for rank in holders:
            specs[role][rank] = by_shape[pieces[rank]]
    return [Call(settings, ByRole(*each), scalars) for each in zip(*specs.values())]


def dry_run(calls: list[Call], machine: Machine, memory_limit: int | None) -> DryRun:
    if calls[0].settings.split == "tune":
        raise UnsupportedError("a dry run cannot time anything; use the split auto here, and tune in `distgemm bench`")
    machine = replace(machine, emulates=emulates_by_default())
    problem, notes = build_problem(calls, machine.has_device), []
    operands = [problem.a, problem.b, problem.d, *problem.extras.values()]
    resident = int(np.max(sum(each.distribution.sizes * each.stored.size * ~each.on_host for each in operands)))
    if resident > machine.memory_bytes:
        notes.append(
            f"a rank's operands take {format_bytes(resident)}, more than its {format_bytes(machine.memory_bytes)}; "
            "divide them with other layouts or more ranks" + ", or keep them on the hosts" * machine.has_device
        )
    if memory_limit is None:
        memory_limit = int(max(0.9 * machine.memory_bytes - resident, machine.memory_bytes / 16))
    target = Target(machine, np.arange(problem.ranks) // machine.ranks_per_node, memory_limit)
    fetches: list[Redistribution] = []
    if is_emulated := problem.precision.is_emulated:
        from distgemm.emulation.preparation import prepare

        prepared = prepare(problem, target)
        problem, fetches, target = prepared.usual, prepared.fetches, prepared.target

    choice = choose(problem, target)
    peak, kernel = _peak_and_kernel(problem, target, choice)
    costs = [redistribution_cost(each, choose_chunk(each, target), target) for each in fetches]
    moves: list[MoveCost | Cost] = [*costs, choice.cost]
    stats = Stats(
        choice.schedule.split,
        list(dict.fromkeys(name for each in moves for name in each.collectives)),
        sum(int(each.received.max()) for each in moves),
        max([peak, *(int(each.workspace.max()) for each in costs)]) + target.kept_bytes,
        "emulated" if is_emulated else kernel,
    )
    run = DryRun(problem, choice, target, stats, notes, resident)
    if not run.fits and not notes:
        notes.append(
            f"a rank's operands take {format_bytes(resident)}, and with the workspace more than its "
            f"{format_bytes(machine.memory_bytes)}; lower the memory limit, or use more ranks"
        )
    return run


def _peak_and_kernel(problem: Problem, target: Target, choice: PricedSchedule) -> tuple[int, str]:
    """From the programs of all ranks, or of the busiest one, with the kernels' whole allowance."""
    schedule = choice.schedule
    lowers_all = problem.ranks**2 * schedule.step_count <= _MESSAGES_LOWERED
    ranks = range(problem.ranks) if lowers_all else [int(schedule.tiles.sizes.argmax())]
    peaks, kernels = [], []
    for rank in ranks:
        compiled = pipeline.compile(problem, target, rank, schedule, moving_bytes=0 if lowers_all else choice.memory)
        others = 0 if lowers_all else choice.memory - compiled.lowered.workspace_bytes
        peaks.append(compiled.program.workspace_bytes + others + compiled.config.workspace + compiled.borrowed_bytes)
        kernels.append(compiled.kernel)
    return max(peaks), next(filter(None, kernels), "none")
