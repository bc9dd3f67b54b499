"""The collective step from every rank's call to this rank's executable."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from distgemm.backends.protocols import Engine, KernelConfig, Kernels, Launch, Transport
from distgemm.backends.rules import Rules
from distgemm.cluster.machine import Machine
from distgemm.comm.team import Team
from distgemm.compiler import pipeline
from distgemm.compiler.explain import Stats, explain, local_products
from distgemm.compiler.lower.redistribution import choose_chunk, lower_redistribution
from distgemm.compiler.memory import free_limit
from distgemm.compiler.schedule.search import choose
from distgemm.compiler.target import Target
from distgemm.ir.operations import CustomOperation, Queue
from distgemm.layout.distribution import Counts, Holding
from distgemm.problem.call import Call
from distgemm.problem.problem import Problem
from distgemm.problem.product import build_problem
from distgemm.problem.redistribution import Redistribution, build_redistribution
from distgemm.problem.result import PinnedResult
from distgemm.runtime.adapters import allocate
from distgemm.runtime.executable import Executable, Report
from distgemm.runtime.executor import Executor

BindCustom = Callable[[Kernels, KernelConfig, CustomOperation, Queue], Launch]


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
        team, engine, has_device = self.team, self.engine, self.machine.has_device
        calls, available = zip(
            *team.allgather_checked(lambda: (call, engine.free_bytes() // self.sharers + engine.workspace_bytes))
        )
        job: Problem | Redistribution
        job = (
            build_redistribution(calls, has_device)
            if call.is_redistribution
            else build_problem(calls, has_device, pinned)
        )
        new_arrays = job.result.new_arrays
        if runs_now and max(spec.nbytes if spec else 0 for spec in new_arrays) > min(available):
            # Planning a product whose result cannot exist could take minutes.
            team.check(lambda: (own := new_arrays[team.rank]) and allocate(own, 0), "allocation")
        limit = free_limit(available, new_arrays, has_device)
        target = Target(self.machine, self.nodes, limit if self.memory_limit is None else min(limit, self.memory_limit))

        if isinstance(job, Redistribution):
            return self.compile_redistribution(job, target, call)
        if job.precision.is_emulated:
            from distgemm.emulation.executable import compile_emulated

            return compile_emulated(self, job, target, call)
        return self.compile_product(job, target, call)

    def compile_redistribution(self, redistribution: Redistribution, target: Target, call: Call) -> Executable:
        chunk = self.team.on_first_rank(lambda: choose_chunk(redistribution, target))

        def bind() -> tuple[Executor, str]:
            kernels = self.engine.kernels(KernelConfig(None, call.settings.options, dict(call.alignments)))
            program = lower_redistribution(redistribution, chunk, self.team.rank)
            return Executor(program, self.engine, kernels, self.transport), ""

        return self._executable(redistribution, bind)

    def compile_product(
        self, problem: Problem, target: Target, call: Call, bind_custom: BindCustom | None = None
    ) -> Executable:
        # One rank searches, so that rounding on unlike processors cannot split the vote.
        schedule, cost = self.team.on_first_rank(lambda: choose(problem, target))
        made: list[Kernels] = []

        def rules_of(config: KernelConfig) -> Rules:
            made.append(self.engine.kernels(config))
            return made[0].rules

        def bind() -> tuple[Executor, str]:
            compiled = pipeline.compile(problem, target, self.team.rank, schedule, dict(call.alignments), rules_of)
            made[0].notes += local_products(compiled.program)
            custom = bind_custom and partial(bind_custom, made[0], compiled.config)
            return Executor(compiled.program, self.engine, made[0], self.transport, custom), compiled.kernel

        executable = self._executable(problem, bind)
        where = f"{self.engine.name} back end, {self.transport.name} transport"
        describe = partial(explain, problem, schedule, cost, target, where=where, notes=made[0].notes)
        executable.report = Report(
            replace(executable.report.stats, split=schedule.split), problem.result, problem, describe
        )
        return executable

    def _executable(self, job: Problem | Redistribution, bind: Callable[[], tuple[Executor, str]]) -> Executable:
        """`bind` gives this rank's executor and the name of its kernel. If it fails, all ranks raise its error."""
        rank, made = self.team.rank, []

        def own_stats() -> Stats:
            executor, kernel = bind()
            made.append(executor)
            return Stats({}, executor.program.collectives, executor.program.bytes_received, executor.peak_bytes, kernel)

        everyone = self.team.allgather_checked(own_stats)
        self.transport.connect(made[0].program.transfers)
        stats = Stats(
            {},
            list(dict.fromkeys(name for each in everyone for name in each.collectives)),
            max(each.bytes_received for each in everyone),
            max(each.peak_workspace_bytes for each in everyone),
            next((each.kernel for each in (everyone[rank], *everyone) if each.kernel), "none"),
        )
        replicas = [each for each in job.inputs if each.distribution.holding is Holding.REPLICAS and self.team.size > 1]
        refs = [ref for operand in (*job.inputs, job.result.operand) if (ref := operand.refs[rank])]
        return Executable(
            made[0],
            precision=job.precision if isinstance(job, Problem) else None,
            new_array=job.result.new_arrays[rank],
            anyone_allocates=any(job.result.new_arrays) or any(each.snapshots for each in job.inputs),
            replicas=[(each.name, each.refs[rank]) for each in replicas],
            operand_bytes=sum(ref.nbytes for ref in refs),
            has_host_operands=any(ref.on_host for ref in refs),
            report=Report(stats, job.result),
        )
