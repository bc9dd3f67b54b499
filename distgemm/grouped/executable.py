"""The collective step from every rank's grouped call to this rank's executable."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from distgemm.backends.cuda.kernels.wgmma import MultiplyRuns
from distgemm.backends.protocols import KernelConfig
from distgemm.comm.team import Team
from distgemm.compiler.explain import Stats, fact_lines, local_products
from distgemm.compiler.legalize.legalizer import legalize
from distgemm.compiler.memory import MemoryNeed, kernel_allowance
from distgemm.compiler.target import Target
from distgemm.grouped.kernels.binder import bind_on_cpu, bind_on_gpu
from distgemm.grouped.kernels.cpu import TEMPORARIES
from distgemm.grouped.kernels.cuda import uses_tensor_cores
from distgemm.grouped.lowering import GroupedLowering, divide
from distgemm.grouped.operations import MultiplyBlocks
from distgemm.grouped.problem import GroupedProblem, read_problem
from distgemm.grouped.tables import Blocks, Column
from distgemm.ir.builder import run_of
from distgemm.ir.program import Program
from distgemm.problem.call import Call
from distgemm.quantities import format_bytes
from distgemm.runtime.executable import Executable, Report
from distgemm.runtime.executor import Executor
from distgemm.runtime.planner import Planner
from distgemm.runtime.replicas import SAMPLE_ELEMENTS, Replica, Sample

# Elements of a product's three matrices. A larger one is worth a launch of its own.
_LARGEST_IN_TABLE, _LARGEST_ON_TENSOR_CORES = 1 << 16, 1 << 22
_SCATTERING = 2654435761  # a prime, whose multiples reach all parts of a block


def compile_grouped(planner: Planner, call: Call, calls: Sequence[Call], available: Sequence[int]) -> Executable:
    """Collective. `calls` are every rank's, with the name of each form in its place."""
    team, engine = planner.team, planner.engine
    problem = read_problem(call, calls, team, planner.machine.has_device)
    target, precision, options = planner.target(available, problem.new_arrays), problem.precision, call.settings.options
    workspace = kernel_allowance(options, target)
    if card := engine.machine.card:
        # The library's tensor cores are many times faster on half types, so those leave the table sooner.
        largest = _LARGEST_ON_TENSOR_CORES >> 2 * (precision.a.size == 2)
        small, set_aside = largest if uses_tensor_cores(precision, card) else _LARGEST_IN_TABLE, workspace
    else:
        small = min(_LARGEST_IN_TABLE, target.memory_limit // 8 // (TEMPORARIES * precision.finish.size))
        set_aside = max(workspace, TEMPORARIES * small * precision.finish.size)
    cuts = None
    if problem.is_divided or (problem.overlaps and not problem.routing):
        cuts = _cuts(problem, team, target)

    def bind() -> tuple[Executor, str]:
        config = KernelConfig(precision, options, dict(call.alignments), workspace, target.memory_limit)
        kernels = engine.kernels(config)
        lowering = GroupedLowering(team.rank, config, kernels.rules, target, small, problem.scaled)
        if problem.routing:
            lowering.routed(*problem.routing, options, problem.overlaps)
        elif cuts is not None:
            lowering.divided(problem.products, cuts)
        else:
            lowering.multiply(problem.products)
        lowered, refusal = lowering.builder.program, MemoryNeed(target).refusal
        if lowered.workspace_bytes + set_aside > target.memory_limit:
            raise refusal(lowered.workspace_bytes)
        program = legalize(lowered, kernels.rules, target.memory_limit, set_aside, refusal, {})
        if card and engine.device is not None:
            custom = partial(bind_on_gpu, engine.device, card, precision)
        else:
            custom = partial(bind_on_cpu, kernels, precision, small)
        executor = Executor(program, engine, kernels, planner.transport, custom)
        return executor, "grouped" if _in_tables(program) else next(iter(kernels.names), "")

    executor, stats = planner.bind_together(bind)
    stats = replace(stats, split={"batch": team.size, "m": 1, "n": 1, "k": 1})
    where = f"{team.size}, {engine.name} back end, {planner.transport.name} transport"
    return Executable(
        executor,
        precision,
        new_array=problem.new_arrays[team.rank],
        anyone_allocates=any(problem.new_arrays),
        replicas=[_replica(each) for each in problem.replicated],
        operand_bytes=sum(spec.nbytes for spec in call.specs if spec),
        has_host_operands=False,
        report=Report(stats, None, explain=partial(_explain, problem, executor.program, where)),
    )


def _cuts(problem: GroupedProblem, team: Team, target: Target) -> Column:
    """A result that may overwrite an input is made whole in the workspace first."""
    if not problem.is_divided:
        return divide(problem.products, 1, target, in_one_step=True)
    # One rank divides, so that rounding on unlike processors cannot give different shares.
    return team.on_first_rank(lambda: divide(problem.products, team.size, target, problem.overlaps))


def _replica(blocks: Blocks) -> Replica:
    """Elements of the blocks alone, since ranks need not agree on the gaps between them."""
    filled = np.flatnonzero(blocks.sizes)
    if not len(filled):
        return blocks.buffer.buffer, None
    numbers = np.arange(SAMPLE_ELEMENTS)
    offset, rows, columns, down, across, ref = blocks.take(filled[numbers * len(filled) // SAMPLE_ELEMENTS])
    place = numbers * _SCATTERING % (rows * columns)
    offsets = offset + place // columns * down + place % columns * across
    low, high = int(offsets.min()), int(offsets.max()) + 1
    return blocks.buffer.buffer, Sample(run_of(ref, low, high - low), offsets.astype(np.int64) - low)


def _in_tables(program: Program) -> list[int]:
    """The number of products in each."""
    operations = (each.operation for each in program.instructions)
    tables = (each for each in operations if isinstance(each, MultiplyBlocks | MultiplyRuns))
    return [each.products.a.length if isinstance(each, MultiplyBlocks) else len(each.sizes) for each in tables]


def _explain(problem: GroupedProblem, program: Program, where: str, stats: Stats) -> str:
    precision, tables = problem.precision, _in_tables(program)
    facts = {
        "products": f"{problem.products.a.length} with a result, as {problem.name}",
        "types": f"{precision.a} x {precision.b} -> {precision.d}, compute type {precision.compute}",
        "ranks": where,
        "collectives": ", ".join(stats.collectives) or "none",
        "received": f"at most {format_bytes(stats.bytes_received)} a rank",
        "kernel": stats.kernel,
        "memory": f"{format_bytes(stats.peak_workspace_bytes)} of workspace",
    }
    notes = [
        f"rank {program.rank} has {sum(tables)} product(s) in {len(tables)} table(s)",
        *local_products(program),
    ]
    return "\n".join(fact_lines(facts, notes))
