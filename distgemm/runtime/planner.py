"""The collective step from every rank's call to this rank's executable."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from distgemm.backends.protocols import Engine, KernelConfig, Kernels, Launch, Transport
from distgemm.backends.rules import Rules
from distgemm.cluster.machine import Machine
from distgemm.comm.team import Team
from distgemm.compiler import pipeline
from distgemm.compiler.cost.host_trip import is_faster_on_host
from distgemm.compiler.explain import Stats, explain, local_products
from distgemm.compiler.lower.redistribution import choose_chunk, lower_redistribution, redistribution_seconds
from distgemm.compiler.memory import free_limit
from distgemm.compiler.result_layout import Layouts, cheapest_layouts
from distgemm.compiler.schedule.search import PricedSchedule, choose
from distgemm.compiler.schedule.stationary import stationary_schedule
from distgemm.compiler.target import Target
from distgemm.compiler.template import Filled, Template
from distgemm.errors import DistGemmError
from distgemm.ir.operations import CustomOperation, Queue
from distgemm.layout.distribution import Counts, Holding
from distgemm.layout.indices import Shape, lengths
from distgemm.layout.layouts import Cheapest
from distgemm.problem.call import ArraySpec, Call
from distgemm.problem.problem import Problem
from distgemm.problem.product import build_problem
from distgemm.problem.redistribution import Redistribution, build_redistribution
from distgemm.problem.result import PinnedResult
from distgemm.quantities import ceil_div
from distgemm.runtime.adapters import allocate
from distgemm.runtime.executable import Executable, Report
from distgemm.runtime.executor import Executor
from distgemm.runtime.tuning import Tuner

BindCustom = Callable[[Kernels, KernelConfig, CustomOperation, Queue], Launch]
_MOST_SCRATCH_RATIO = 16  # to the operands' bytes: with this much, no memory limit changes a product's kernels


class Purpose(NamedTuple):
    """What is known of the calls that an executable will serve."""

    is_planned: bool = False  # they are a plan's, so compiling may take its time
    runs_now: bool = True
    pinned: PinnedResult | None = None


class Resizable(NamedTuple):
    """What makes an executable for other sizes from the template of one that was compiled in full."""

    template: Template
    config: KernelConfig
    first: Executable
    planner: "Planner"


@dataclass(frozen=True)
class Planner:
    team: Team
    engine: Engine
    transport: Transport
    machine: Machine
    nodes: Counts
    sharers: int  # ranks that draw on this rank's memory
    memory_limit: int | None
    # Gives the CPU's planner for this one, where host operands may be multiplied there instead of on the GPU.
    on_host: "Callable[[Planner], Planner] | None" = None
    tuner: Tuner | None = None  # of the one call that this planner compiles, if its split is "tune"

    def compile(self, call: Call, purpose: Purpose) -> Executable:
        team, engine, has_device = self.team, self.engine, self.machine.has_device
        told = call._replace(grouping=call.grouping.name) if call.grouping else call
        calls, available = zip(
            *team.allgather_checked(lambda: (told, engine.free_bytes() // self.sharers + engine.workspace_bytes))
        )
        if self.on_host and not call.is_redistribution and (host := self._host_planner(calls, purpose)):
            return host.compile(call, purpose)
        if any(each.grouping for each in calls):
            from distgemm.grouped.executable import compile_grouped

            return compile_grouped(self, call, calls, available)
        job: Problem | Redistribution
        if call.is_redistribution:
            job = build_redistribution(calls, has_device)
        else:
            job = build_problem(calls, has_device, purpose.pinned)
            if team.size > 1 and isinstance(call.settings.out_layout, Cheapest) and not purpose.pinned:
                job = self._with_cheapest_result(job, calls, min(available))
        new_arrays = job.result.new_arrays
        if purpose.runs_now and max(spec.nbytes if spec else 0 for spec in new_arrays) > min(available):
            # Planning a product whose result cannot exist could take minutes.
            team.check(lambda: (own := new_arrays[team.rank]) and allocate(own, 0), "allocation")
        target = self.target(available, new_arrays)
        if isinstance(job, Redistribution):
            return self.compile_redistribution(job, target, call)
        planner = self._with_tuner() if call.settings.split == "tune" else self
        if job.precision.is_emulated:
            from distgemm.emulation.executable import compile_emulated

            return compile_emulated(planner, job, target, calls)
        return planner.compile_product(job, target, calls, purpose.is_planned)

    def target(self, available: Sequence[int], new_arrays: Sequence[ArraySpec | None]) -> Target:
        """`available` is each rank's free bytes, before it allocates its new array."""
        limit = free_limit(available, new_arrays, self.machine.has_device)
        return Target(self.machine, self.nodes, limit if self.memory_limit is None else min(limit, self.memory_limit))

    def _with_tuner(self) -> "Planner":
        neighbours = int((self.nodes == self.nodes[self.team.rank]).sum())
        return replace(self, tuner=Tuner(self.team, neighbours))

    def _with_cheapest_result(self, problem: Problem, calls: Sequence[Call], available: int) -> Problem:
        """Collective. The problem with its result in the layout that costs least, which one rank chooses."""

        def rebuilt(layouts: Layouts) -> Problem:
            return build_problem(calls, self.machine.has_device, PinnedResult(layouts))

        target = Target(self.machine, self.nodes, available if self.memory_limit is None else self.memory_limit)
        layouts = self.team.on_first_rank(lambda: cheapest_layouts(problem, calls[0].settings, rebuilt, target))
        return problem if layouts == problem.result.layouts else rebuilt(layouts)

    def _host_planner(self, calls: Sequence[Call], purpose: Purpose) -> "Planner | None":
        """The CPU's, if all arrays are on the hosts and the product is grouped or priced faster there."""
        assert self.on_host
        if not _are_all_on_hosts(calls):
            return None
        if any(call.grouping for call in calls):
            return self.on_host(self)
        host, problem = self.on_host(self), build_problem(calls, False, purpose.pinned)
        tile = _local_tile(problem, Target(host.machine, self.nodes, 0), self.team.rank)
        is_faster = is_faster_on_host(problem, tile, host.machine, self.machine)
        return host if self.team.intersect(is_faster, 8, "planning") else None

    def resize(self, resizable: Resizable | None, serial: int, call: Call) -> Executable | None:
        """Collective. The executable from the template with this serial number, if every rank can fill its own in."""
        filled = executable = None
        if resizable and (filled := resizable.template.fill(call.specs)):
            try:
                executable = self._bind_filled(resizable, filled, call)
            except DistGemmError:  # compiling in full raises it on every rank
                executable = None
        if self.team.size == 1:
            return executable
        shared = [filled.extents[axis] for axis in resizable.template.shared_axes] if resizable and filled else []
        return executable if self.team.all_same((serial, *shared) if executable else (), "planning") else None

    def _bind_filled(self, resizable: Resizable, filled: Filled, call: Call) -> Executable | None:
        template, config, first, planner = resizable
        problem = template.problem
        if planner.engine is not self.engine:
            tile = problem.axes.by_group(filled.extents)
            if not is_faster_on_host(problem, tile, planner.machine, self.machine):
                return None
        config = KernelConfig(config.precision, config.options, dict(call.alignments), *config[3:])
        kernels = planner.engine.kernels(config)
        nbytes = sum([spec.nbytes for spec in (*call.specs, filled.new_array) if spec])
        ample = min(_MOST_SCRATCH_RATIO * nbytes, 2 * kernels.rules.staging_cap)
        if (limit := template.target.memory_limit) < ample and limit != self.memory_limit:
            return None  # memory was short when the template was made, and may not be now
        program = pipeline.fit(filled.lowered, problem, template.target, filled.extents, config, kernels.rules)
        executor = Executor(program, planner.engine, kernels, planner.transport)
        replicas = first.replicas and [(role, template.whole(role, call.specs, filled)) for role, _ in first.replicas]
        facts = first.anyone_allocates, replicas, nbytes, first.has_host_operands, first.report
        return Executable(executor, first.precision, filled.new_array, *facts)

    def compile_redistribution(self, redistribution: Redistribution, target: Target, call: Call) -> Executable:
        chunk = self.team.on_first_rank(lambda: choose_chunk(redistribution, target))

        def bind() -> tuple[Executor, str]:
            kernels = self.engine.kernels(KernelConfig(None, call.settings.options, dict(call.alignments)))
            program = lower_redistribution(redistribution, chunk, self.team.rank)
            return Executor(program, self.engine, kernels, self.transport), ""

        executable = self._executable(redistribution, bind)
        predict = partial(redistribution_seconds, redistribution, chunk, target)
        executable.report = replace(executable.report, predict=predict)
        return executable

    def compile_product(
        self,
        problem: Problem,
        target: Target,
        calls: Sequence[Call],
        is_planned: bool,
        bind_custom: BindCustom | None = None,
        choice: PricedSchedule | None = None,
    ) -> Executable:
        def bind_trial(choice: PricedSchedule, target: Target) -> Executor:
            return self.compile_product(problem, target, calls, is_planned, bind_custom, choice).executor

        rank = self.team.rank
        if self.tuner and not choice:
            choice = self.tuner.choose(problem, target, bind_trial)
        # One rank searches, so that rounding on unlike processors cannot split the vote.
        schedule, cost = choice or self.team.on_first_rank(lambda: choose(problem, target))
        made: list[Kernels] = []
        compilations: list[pipeline.Compilation] = []

        def rules_of(config: KernelConfig) -> Rules:
            made.append(self.engine.kernels(config._replace(is_planned=is_planned)))
            return made[0].rules

        def bind() -> tuple[Executor, str]:
            compiled = pipeline.compile(problem, target, rank, schedule, dict(calls[rank].alignments), rules_of)
            compilations.append(compiled)
            made[0].notes += local_products(compiled.program)
            custom = bind_custom and partial(bind_custom, made[0], compiled.config)
            return Executor(compiled.program, self.engine, made[0], self.transport, custom), compiled.kernel

        executable = self._executable(problem, bind)
        where = f"{self.engine.name} back end, {self.transport.name} transport"
        describe = partial(explain, problem, schedule, cost, target, where=where, notes=made[0].notes)
        stats = replace(executable.report.stats, split=schedule.split)
        executable.report = Report(stats, problem.result, problem, describe, lambda: cost.seconds)
        if self.tuner:
            made[0].notes += self.tuner.notes
        # Other sizes are tuned anew, and may be faster on the CPU.
        is_final = is_planned or self.tuner or (self.on_host and _are_all_on_hosts(calls))
        if not is_final and (template := Template.of(problem, target, schedule, compilations[0].lowered, calls)):
            executable.resizable = Resizable(template, compilations[0].config, replace(executable), self)
        return executable

    def bind_together(self, bind: Callable[[], tuple[Executor, str]]) -> tuple[Executor, Stats]:
        """`bind` gives this rank's executor and the name of its kernel. If it fails, all ranks raise its error."""
        rank, made = self.team.rank, []

        def own_stats() -> Stats:
            executor, kernel = bind()
            made.append(executor)
            return Stats({}, executor.program.collectives, executor.program.bytes_received, executor.peak_bytes, kernel)

        everyone = self.team.allgather_checked(own_stats)
        self.transport.connect(made[0].program.transfers)
        return made[0], Stats(
            {},
            list(dict.fromkeys(name for each in everyone for name in each.collectives)),
            max(each.bytes_received for each in everyone),
            max(each.peak_workspace_bytes for each in everyone),
            next((each.kernel for each in (everyone[rank], *everyone) if each.kernel), "none"),
        )

    def _executable(self, job: Problem | Redistribution, bind: Callable[[], tuple[Executor, str]]) -> Executable:
        rank, (executor, stats) = self.team.rank, self.bind_together(bind)
        replicas = [each for each in job.inputs if each.distribution.holding is Holding.REPLICAS and self.team.size > 1]
        refs = [ref for operand in (*job.inputs, job.result.operand) if (ref := operand.refs[rank])]
        return Executable(
            executor,
            precision=job.precision if isinstance(job, Problem) else None,
            new_array=job.result.new_arrays[rank],
            anyone_allocates=any(job.result.new_arrays) or any(each.snapshots for each in job.inputs),
            replicas=[(each.name, each.refs[rank]) for each in replicas],
            operand_bytes=sum(ref.nbytes for ref in refs),
            has_host_operands=any(ref.on_host for ref in refs),
            report=Report(stats, job.result),
        )


def _are_all_on_hosts(calls: Sequence[Call]) -> bool:
    return not any(spec and spec.device is not None for call in calls for spec in call.specs)


def _local_tile(problem: Problem, target: Target, rank: int) -> Shape:
    """The rank's tile of (batch, m, n, k) where the operands lie, or else with the longest axis divided evenly."""
    if schedule := stationary_schedule(problem, target, 1):
        return problem.axes.by_group(lengths(schedule.tiles.region(rank)))
    extents = list(problem.axes.by_group(problem.extents))
    extents[extents.index(max(extents))] = ceil_div(max(extents), problem.ranks)
    return tuple(extents)
