"""An emulated product's executable: the guard runs first, and selects the program that suits the call's data."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from distgemm.backends.protocols import SMS_FOR_TRANSFERS, KernelConfig
from distgemm.compiler.explain import Stats
from distgemm.compiler.memory import kernel_allowance
from distgemm.compiler.target import Target
from distgemm.emulation.guard import BoundBlock, Guard
from distgemm.emulation.guard_programs import guard_blocks
from distgemm.emulation.kernels.binder import bind_emulating
from distgemm.emulation.moduli import Exactness
from distgemm.emulation.preparation import Preparation, prepare
from distgemm.emulation.problem import EmulatedProblem
from distgemm.problem.call import Call
from distgemm.problem.problem import Problem
from distgemm.runtime.executable import Executable, Run
from distgemm.runtime.executor import Executor
from distgemm.runtime.planner import Planner

_VARIANTS_KEPT = 8
_GUARD_TEMPORARIES = 2 << 20
_FALLBACK = "the guard chose a native product, for NaN, infinity or data of wide range"


def compile_emulated(planner: Planner, problem: Problem, target: Target, calls: Sequence[Call]) -> Executable:
    """Collective. The executable of the product for ordinary data, which selects another where the guard says so."""
    team, prepared, call = planner.team, prepare(problem, target), calls[planner.team.rank]
    fetches = [planner.compile_redistribution(each, prepared.target, call) for each in prepared.fetches]
    guard = team.check(lambda: _bind_guard(planner, prepared, fetches, call))
    guard_bytes = max(team.allgather_checked(lambda: guard.peak_bytes))
    bind_custom = partial(bind_emulating, planner.engine.device, SMS_FOR_TRANSFERS * (team.size > 1))

    @lru_cache(maxsize=_VARIANTS_KEPT)
    def variant(exactness: Exactness | None) -> Executable:
        product = EmulatedProblem.of(prepared.native, exactness) if exactness else prepared.native
        executable = planner.compile_product(product, prepared.target, calls, True, bind_custom)
        stats = _with_guard(executable.report.stats, fetches, prepared.target.kept_bytes, guard_bytes)
        executable.report = replace(executable.report, stats=replace(stats, kernel="emulated") if exactness else stats)
        if not exactness:
            executable.executor.kernels.notes.append(_FALLBACK)
        return executable

    usual = variant(prepared.usual.exactness)

    def select(stream: int, owners: list[Any], run: Run) -> Executable:
        frame = usual.executor.frame
        chosen = variant(guard.inspect(frame, stream, owners, run))
        team.check(lambda: owners.append(guard.share_frame(frame, chosen.executor)), "allocation")
        return chosen

    has_host_operands = any(each.has_host_operands for each in (usual, *fetches))
    return replace(usual, select=select, has_host_operands=has_host_operands)


def _bind_guard(planner: Planner, prepared: Preparation, fetches: list[Executable], call: Call) -> Guard:
    problem, engine = prepared.usual, planner.engine
    workspace = kernel_allowance(problem.options, prepared.target, _GUARD_TEMPORARIES)
    config = KernelConfig(None, problem.options, dict(call.alignments), workspace)
    kernels = engine.kernels(config)
    custom = partial(bind_emulating, engine.device, 0, kernels, config)
    bind = partial(Executor, engine=engine, kernels=kernels, transport=planner.transport, bind_custom=custom)
    blocks = [
        BoundBlock(block, [*map(bind, block.rounds)], bind(block.scaling))
        for block in guard_blocks(problem, planner.team.rank, prepared.target)
    ]
    return Guard(problem, planner.team, engine, [each.executor for each in fetches], blocks, prepared.kept)


def _with_guard(product: Stats, fetches: list[Executable], kept_bytes: int, guard_bytes: int) -> Stats:
    parts = [*(each.report.stats for each in fetches), product]
    return replace(
        product,
        collectives=list(dict.fromkeys(name for each in parts for name in each.collectives)),
        bytes_received=sum(each.bytes_received for each in parts),
        peak_workspace_bytes=kept_bytes + max(guard_bytes, product.peak_workspace_bytes),
    )
