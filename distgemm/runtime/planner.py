"""The collective step from every rank's call to this rank's executor."""

import cmath
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from distgemm.backends.protocols import Engine, KernelConfig, Kernels, Transport
from distgemm.backends.rules import Alignments
from distgemm.cluster.machine import Machine
from distgemm.comm.team import Team
from distgemm.compiler.cost.moves import Target
from distgemm.compiler.explain import Stats, explain, local_products
from distgemm.compiler.legalize.legalizer import legalize
from distgemm.compiler.lower.product import lower
from distgemm.compiler.lower.redistribution import choose_chunk, lower_redistribution
from distgemm.compiler.memory import kept_buffers
from distgemm.compiler.schedule.search import Choice, choose, engine_reserve, kernel_allowance
from distgemm.emulation.guard import Guard, Surveyed
from distgemm.emulation.guard_programs import check_guard_fits, limit_beside, summed_first, survey
from distgemm.emulation.moduli import Exactness
from distgemm.errors import ArgumentError
from distgemm.ir.program import Program
from distgemm.layout.distribution import Counts, Holding
from distgemm.problem.call import ArraySpec, Call
from distgemm.problem.elements import ElementType
from distgemm.problem.operands import Operand
from distgemm.problem.problem import Problem
from distgemm.problem.product import build_problem
from distgemm.problem.redistribution import Redistribution, build_redistribution
from distgemm.problem.result import PinnedResult, Result
from distgemm.runtime.adapters import allocate
from distgemm.runtime.arguments import as_scalar
from distgemm.runtime.executor import Executor

Scalars = tuple[complex, complex, complex]
_VARIANTS_KEPT = 8
_GUARD_TEMPORARIES = 2 << 20


@dataclass
class Executable:
    """What one set of calls comes to. It holds no operand and no workspace."""

    executor: Executor
    kernels: Kernels  # own what the executor's launches point to
    result: Result
    new_array: ArraySpec | None  # the result that this rank allocates
    anyone_allocates: bool
    replicas: list[Operand]
    stats: Stats
    operand_bytes: int  # of the arrays that a call on this rank keeps alive
    has_host_operands: bool
    problem: Problem | None = None
    explain: Callable[[Stats], str] = str
    has_run: bool = False
    epoch: int = -1  # of the workspace, when it was last known to fit on every rank
    scalars: Scalars | None = None  # as last given
    guard: Guard | None = None  # of an emulated product, whose program then depends on the data:
    variant: Callable[[Exactness | None], "Executable"] | None = None  # collective, and keeps what it compiles

    def set_scalars(self, scalars: Scalars) -> None:
        if self.problem:
            frame, scale, finish = self.executor.frame, self.problem.precision.scale, self.problem.precision.finish
            names = "alpha", "beta", "d_scale"
            frame.alpha, frame.beta, frame.gain = map(_rounded, scalars, names, (scale, scale, finish))
        self.scalars = scalars


def _rounded(value: complex, name: str, type_: ElementType) -> complex:
    if value.imag and not type_.is_complex:
        raise ArgumentError(
            f"{name} is {value}, but the result or scale_type is real; pass complex operands or a complex type_d"
        )
    if type_.is_integer:
        if not abs(value) <= type_.largest or value != int(value.real):
            raise ArgumentError(f"{name} is {value}, but scale_type is int32; set scale_type='float64'")
        return int(value.real)
    value = as_scalar(value, name)
    with np.errstate(all="ignore"):
        rounded: complex = type_.dtype.type(value).item()
    if (cmath.isfinite(value) and not cmath.isfinite(rounded)) or (value and not rounded):
        raise ArgumentError(f"{name} is {value}, beyond the range of {type_}; set a wider scale_type")
    return rounded


@dataclass(frozen=True)
class Planner:
    team: Team
    engine: Engine
    transport: Transport
    machine: Machine
    nodes: Counts
    sharers: int  # ranks that draw on this rank's memory
    memory_limit: int | None

    def compile(self, call: Call, pinned: PinnedResult | None, runs_now: bool) -> Executable:
        team, engine = self.team, self.engine

        def introduce() -> tuple[Call, int]:
            return call, engine.free_bytes() // self.sharers + engine.workspace_bytes

        calls, available = zip(*team.allgather_checked(introduce))
        has_device = self.machine.has_device
        job = (
            build_redistribution(calls, has_device)
            if call.is_redistribution
            else build_problem(calls, has_device, pinned)
        )
        sizes = [spec.view.size * spec.itemsize if spec else 0 for spec in job.result.new_arrays]
        if runs_now and max(sizes) > min(available):
            # Planning a product whose result cannot exist could take minutes.
            own = job.result.new_arrays[team.rank]
            team.allgather_checked(lambda: bool(own and allocate(own, 0)), "allocation")
        target = Target(self.machine, self.nodes, self._limit(job.result, available))
        if isinstance(job, Redistribution):
            return self._compile_redistribution(job, target, call)
        return (self._compile_emulated if job.precision.exactness else self._compile_product)(job, target, call)

    def _moving_kernels(self, call: Call, workspace: int = 0) -> Kernels:
        return self.engine.kernels(KernelConfig(None, call.settings.options, dict(call.alignments), workspace))

    def _compile_redistribution(self, redistribution: Redistribution, target: Target, call: Call) -> Executable:
        team = self.team
        chunk = team.allgather_checked(lambda: choose_chunk(redistribution, target) if team.rank == 0 else 0)[0]
        return self._bind(
            redistribution, lambda: (lower_redistribution(redistribution, chunk, team.rank), self._moving_kernels(call))
        )

    def _compile_emulated(self, given: Problem, target: Target, call: Call) -> Executable:
        """The product for ordinary data, with the guard that may choose another."""
        problem, redistributions = summed_first(given)
        check_guard_fits(problem, target)
        kept = kept_buffers(problem)
        target = replace(target, memory_limit=limit_beside(kept, target.memory_limit))
        summations = [self._compile_redistribution(each, target, call) for each in redistributions]
        kernels = self._moving_kernels(call, kernel_allowance(problem, target.memory_limit, _GUARD_TEMPORARIES))
        guards: list[Guard] = []

        def make_guard() -> int:
            bind = partial(Executor, engine=self.engine, kernels=kernels, transport=self.transport)
            blocks = [
                Surveyed(block, [*map(bind, block.rounds)], bind(block.judgement))
                for block in survey(problem, self.team.rank, target.memory_limit)
            ]
            guards.append(Guard(problem, self.team, self.engine, [each.executor for each in summations], blocks, kept))
            return guards[0].workspace_bytes + kernels.transient_bytes

        guard_bytes = max(self.team.allgather_checked(make_guard))

        @lru_cache(maxsize=_VARIANTS_KEPT)
        def variant(exactness: Exactness | None) -> Executable:
            precision = replace(problem.precision, exactness=exactness)
            compiled = self._compile_product(replace(problem, precision=precision), target, call)
            parts = [each.stats for each in (*summations, compiled)]
            compiled.stats = replace(
                compiled.stats,
                collectives=list(dict.fromkeys(name for each in parts for name in each.collectives)),
                bytes_received=sum(each.bytes_received for each in parts),
                peak_workspace_bytes=sum(kept.values()) + max(guard_bytes, compiled.stats.peak_workspace_bytes),
                kernel="emulated" if exactness else compiled.stats.kernel,
            )
            return compiled

        usual = variant(problem.precision.exactness)
        has_host_operands = any(each.has_host_operands for each in (usual, *summations))
        return replace(usual, guard=guards[0], variant=variant, has_host_operands=has_host_operands)

    def _limit(self, result: Result, available: tuple[int, ...]) -> int:
        def taken(spec: ArraySpec | None) -> int:
            is_here = spec is not None and (spec.device is not None) == self.machine.has_device
            return spec.view.size * spec.itemsize if spec and is_here else 0

        # A result that does not fit is reported when it is allocated, in its own terms.
        free = min(max(room - taken(spec), room // 16) for room, spec in zip(available, result.new_arrays))
        return free if self.memory_limit is None else min(free, self.memory_limit)

    def _compile_product(self, problem: Problem, target: Target, call: Call) -> Executable:
        team = self.team
        # One rank searches, so that rounding on unlike processors cannot split the vote.
        choice = team.allgather_checked(lambda: search(problem, target, self.engine) if team.rank == 0 else None)[0]
        assert choice is not None
        compiled = self._bind(
            problem, lambda: rank_program(problem, choice, target, team.rank, self.engine, dict(call.alignments))
        )
        where = f"{self.engine.name} back end, {self.transport.name} transport"
        describe = partial(explain, problem, *choice, target, where=where, notes=compiled.kernels.notes)
        stats = replace(compiled.stats, split=choice.schedule.split)
        return replace(compiled, stats=stats, problem=problem, explain=describe)

    def _bind(self, job: Problem | Redistribution, make_program: Callable[[], tuple[Program, Kernels]]) -> Executable:
        made: list[tuple[Program, Kernels, Executor]] = []

        def bind() -> Stats:
            program, kernels = make_program()
            executor = Executor(program, self.engine, kernels, self.transport)
            made.append((program, kernels, executor))
            peak = executor.workspace_bytes + kernels.transient_bytes
            return Stats({}, program.collectives, program.bytes_received, peak, next(iter(kernels.names), ""))

        everyone = self.team.allgather_checked(bind)
        program, kernels, executor = made[0]
        self.transport.connect(program.transfers)
        stats = Stats(
            {},
            list(dict.fromkeys(name for each in everyone for name in each.collectives)),
            max(each.bytes_received for each in everyone),
            max(each.peak_workspace_bytes for each in everyone),
            next((each.kernel for each in (everyone[self.team.rank], *everyone) if each.kernel), "none"),
        )
        replicas = [each for each in job.inputs if each.distribution.holding is Holding.REPLICAS and self.team.size > 1]
        refs = [ref for operand in (*job.inputs, job.result.operand) if (ref := operand.refs[self.team.rank])]
        held = sum(ref.nbytes for ref in refs), any(ref.on_host for ref in refs)
        new_arrays = job.result.new_arrays
        allocates = any(new_arrays) or any(each.snapshots for each in job.inputs)
        return Executable(executor, kernels, job.result, new_arrays[self.team.rank], allocates, replicas, stats, *held)


def search(problem: Problem, target: Target, engine: Engine) -> Choice:
    workspace = kernel_allowance(problem, target.memory_limit, engine.default_kernel_workspace)
    return choose(problem, target, engine_reserve(problem, target.memory_limit, workspace))


def rank_program(
    problem: Problem, choice: Choice, target: Target, rank: int, engine: Engine, alignments: Alignments
) -> tuple[Program, Kernels]:
    limit, program = target.memory_limit, lower(problem, choice.schedule, rank)
    workspace = kernel_allowance(problem, limit, engine.default_kernel_workspace)
    kernels = engine.kernels(KernelConfig(problem.precision, problem.options, alignments, workspace, limit))
    legalize(program, kernels.rules, limit, workspace)
    kernels.notes += local_products(program)
    return program, kernels
