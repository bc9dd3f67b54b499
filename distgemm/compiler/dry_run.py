"""A product planned and priced from its description alone, with no MPI and no GPU."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from distgemm.backends.rules import CublasRules, NumpyRules
from distgemm.cluster.capabilities import TensorCoreCapabilities
from distgemm.cluster.machine import Machine
from distgemm.compiler.cost.moves import Target
from distgemm.compiler.cost.schedules import lower_bound_elements
from distgemm.compiler.explain import Stats, explain
from distgemm.compiler.legalize.legalizer import legalize
from distgemm.compiler.lower.product import lower
from distgemm.compiler.lower.redistribution import choose_chunk, redistribution_cost
from distgemm.compiler.memory import kept_buffers
from distgemm.compiler.schedule.search import Choice, choose, engine_reserve, kernel_allowance
from distgemm.emulation.guard_programs import check_guard_fits, limit_beside, summed_first
from distgemm.layout.distribution import Distribution
from distgemm.layout.indices import Shape
from distgemm.layout.layouts import Root
from distgemm.layout.view import View
from distgemm.problem.call import ROLES, ArraySpec, Call, ScalarKinds, Settings
from distgemm.problem.descriptor import MATRIX_AXES
from distgemm.problem.elements import ElementType
from distgemm.problem.operands import about
from distgemm.problem.problem import Problem, axis_names
from distgemm.problem.product import build_problem
from distgemm.quantities import format_bytes

_KERNEL_WORKSPACE = {"cuda": 32 << 20, "cpu": 2 << 20}
_MESSAGES_LOWERED = 2048  # beyond about this many over all ranks, the bound on memory stands in for the programs


@dataclass(frozen=True)
class DryRun:
    problem: Problem
    choice: Choice
    target: Target
    stats: Stats
    notes: list[str]

    @property
    def lower_bound_bytes(self) -> int:
        size = min(operand.type.size for operand in (self.problem.a, self.problem.b, self.problem.d))
        return int(lower_bound_elements(self.problem.extents, self.problem.ranks) * size)

    def explain(self, ranks_shown: int) -> str:
        where = f"{self.target.machine.backend} back end, dry run"
        return explain(self.problem, *self.choice, self.target, self.stats, where, self.notes, ranks_shown)


def distribution_of(role: str, shape: Shape, settings: Settings, ranks: int) -> Distribution:
    """Where an array of this global shape, as passed, lies under its layout."""
    options = settings.options
    rows, columns = MATRIX_AXES.get(role, ("m", "n"))
    transposed = role in "ab" and any(getattr(options, f"{kind}transpose_{role}") for kind in ("", "conjugate_"))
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
        pieces = list(map(tuple, distribution_of(role, shape, settings, ranks).lengths.T.tolist()))
        device, layout = 0 if on_device else None, settings.layout(role)
        by_shape = {piece: ArraySpec(type_.name, type_.size, View.dense(piece), device=device) for piece in set(pieces)}
        holders = [layout.rank] if isinstance(layout, Root) else range(ranks)
        for rank in holders:
            specs[role][rank] = by_shape[pieces[rank]]
    return [Call(settings, each, scalars) for each in zip(*specs.values())]


def dry_run(calls: list[Call], machine: Machine, memory_limit: int | None) -> DryRun:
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
    problem, summing = summed_first(problem) if problem.precision.exactness else (problem, [])
    if kept := kept_buffers(problem):
        check_guard_fits(problem, target)
    memory_limit = limit_beside(kept, memory_limit)
    target = replace(target, memory_limit=memory_limit)
    workspace = kernel_allowance(problem, memory_limit, _KERNEL_WORKSPACE[machine.backend])
    schedule, cost = choice = choose(problem, target, engine_reserve(problem, memory_limit, workspace))

    hopper = TensorCoreCapabilities.for_compute_capability(9, 0)
    rules = CublasRules(problem.precision, hopper, {}) if machine.has_device else NumpyRules(problem.precision)
    lowers_all = problem.ranks**2 * schedule.step_count <= _MESSAGES_LOWERED
    peak = 0
    for rank in range(problem.ranks) if lowers_all else [int(schedule.tiles.sizes.argmax())]:
        program = lower(problem, schedule, rank)
        unseen = 0 if lowers_all else choice.memory - program.workspace_bytes
        legalize(program, rules, memory_limit, workspace + unseen)
        peak = max(peak, program.workspace_bytes + unseen + workspace)
    kernel = ("cublaslt" if machine.has_device else "numpy") if prod(problem.extents) else "none"
    costs = [redistribution_cost(each, choose_chunk(each, target), target) for each in summing]
    peak = max([peak, *(int(cost.workspace.max()) for cost in costs)]) + sum(kept.values())
    collectives = dict.fromkeys([*(name for cost in costs for name in cost.collectives), *cost.collectives])
    received = sum(int(cost.received.max()) for cost in costs) + int(cost.received.max())
    stats = Stats(schedule.split, list(collectives), received, peak, "emulated" if kept else kernel)
    return DryRun(problem, choice, target, stats, notes)
