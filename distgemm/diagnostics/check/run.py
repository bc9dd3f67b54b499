"""The whole check: sizes the cases for the ranks at hand, runs them, and looks for slow ranks and links."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from distgemm.cluster.launcher import load_mpi, node_name
from distgemm.diagnostics.check import outliers
from distgemm.diagnostics.check.cases import Budget, MoveCase, cases
from distgemm.diagnostics.check.local_cases import local_cases
from distgemm.diagnostics.check.rows import Row, Runner
from distgemm.errors import DistGemmError, UnsupportedError
from distgemm.problem import elements as el
from distgemm.problem.operands import name_ranks
from distgemm.runtime.context import Context
from distgemm.runtime.resources import Resources

# Modelled seconds of a product, bytes of an operand, and timed calls.
_FULL_EFFORT = 10e-3, 128 << 20, 5  # with a GPU for each rank
_LIGHT_EFFORT = 1e-3, 2 << 20, 3
_MARGIN_ON_SHARED_CPUS = 5  # how much further a rank or link must then stand out
_OPERANDS_HELD = 16  # at most, counting workspace, baseline and the oracle's copies


@dataclass
class CheckResult:
    """The same on every rank."""

    rows: list[Row] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # why, by name
    gemm_rates: list[float] = field(default_factory=list)  # of each rank in float32, if there are several
    link_bandwidths: dict[str, tuple[float, float]] = field(default_factory=dict)  # the least and most, by level
    slow: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def failure(self) -> str | None:
        wrong = [f"{row.name} (on {name_ranks(row.wrong_ranks)})" for row in self.rows if row.wrong_ranks]
        if not wrong:
            return None
        return f"wrong results in {len(wrong)} of {len(self.rows)} rows: {'; '.join(wrong)}"


def run_check(context: Context, grid: tuple[int, int]) -> CheckResult:
    """Collective. `grid` has as many places as the context has ranks."""
    resources, result = Resources(context), CheckResult()
    team, engine, has_device = resources.team, resources.engine, context.backend == "cuda"
    nodes, cpus, sharers = zip(
        *team.allgather_checked(lambda: (node_name(), os.sched_getaffinity(0), resources.sharers))
    )
    shares_gpu, shares_cpus = has_device and max(sharers) > 1, _share_cpus(nodes, cpus)
    if shares_gpu:
        result.notes.append("ranks that share a card give no meaningful times; only the errors count")
    elif shares_cpus:
        result.notes.append("ranks that share CPUs wait for their turn, which the times include")

    seconds, nbytes, repeats = _FULL_EFFORT if has_device and not shares_gpu else _LIGHT_EFFORT
    free = min(team.allgather_checked(lambda: engine.free_bytes() // resources.sharers))
    nbytes = min(nbytes, min(free, resources.host_bytes()) // _OPERANDS_HELD)
    # The nominal rates, since a machine file may be what is wrong.
    budget = Budget(team.on_first_rank(lambda: engine.machine), seconds, nbytes)
    runner, side = Runner(context, grid, repeats), budget.side(el.FLOAT32)
    _run_cases(runner, budget, grid, result)
    with _alone(context) as alone:
        for case in local_cases():
            with _naming(case.name):
                result.rows.append(runner.local(case, alone))
        products = outliers.time_ranks(context, alone, side) if team.size > 1 else []

    if team.size == 1:
        result.skipped["collectives"] = "there is one rank"
        return result
    swapped = nbytes // 2
    links = outliers.time_links(context, swapped)
    result.gemm_rates = [2 * side**3 / each for each in products]
    for level, each in outliers.by_level(links, nodes).items():
        result.link_bandwidths[level] = swapped / max(each.values()), swapped / min(each.values())
    if not shares_gpu:
        margin = _MARGIN_ON_SHARED_CPUS if shares_cpus else 1
        result.slow = [*outliers.slow_ranks(products, nodes, margin), *outliers.slow_links(links, nodes, margin)]
    return result


def _alone(context: Context) -> AbstractContextManager[Context]:
    """A context like this one, for each rank by itself. Collective."""
    if context.size == 1:
        return nullcontext(context)
    resources = Resources(context)
    same: dict[str, Any] = {"backend": context.backend, "transport": context.transport, "device": context.device}
    return resources.team.check(lambda: Context(load_mpi().COMM_SELF, memory_limit=resources.memory_limit, **same))


@contextmanager
def _naming(row: str) -> Iterator[None]:
    try:
        yield
    except DistGemmError as error:
        error.args = (f"in the row `{row}`: {error}",)
        raise


def _share_cpus(nodes: tuple[str, ...], cpus: tuple[set[int], ...]) -> bool:
    of_node: dict[str, set[int]] = defaultdict(set)
    for node, own in zip(nodes, cpus):
        of_node[node] |= own
    return any(count > len(of_node[node]) for node, count in Counter(nodes).items())


def _run_cases(runner: Runner, budget: Budget, grid: tuple[int, int], result: CheckResult) -> None:
    for case in cases(budget, grid):
        with _naming(case.name):
            try:
                row = runner.move(case) if isinstance(case, MoveCase) else runner.product(case)
            except UnsupportedError as error:
                if isinstance(case, MoveCase) or not case.is_optional:
                    raise
                result.skipped[case.name] = str(error)
                continue
        if isinstance(case, MoveCase) or case.kernel in (None, row.kernel) or row.wrong_ranks:
            result.rows.append(row)
        else:
            result.skipped[case.name] = f"on this machine {row.kernel} takes that product"
