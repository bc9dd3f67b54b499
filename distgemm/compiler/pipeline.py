"""The one way from a problem to a rank's program: choose a schedule, lower it, and legalize the products.

Live calls, the dry run and the tests' simulator all compile here.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, singledispatch

from distgemm.backends.kernel_list import rules_for
from distgemm.backends.protocols import KernelConfig
from distgemm.backends.rules import Alignments, Rules
from distgemm.compiler.cost.products import may_emulate
from distgemm.compiler.legalize.block_scales import NeedsConversion
from distgemm.compiler.legalize.legalizer import legalize
from distgemm.compiler.lower.product import lower
from distgemm.compiler.lower.scaled_product import ScaledLowering
from distgemm.compiler.memory import kernel_allowance, need_of
from distgemm.compiler.schedule.schedule import Schedule
from distgemm.compiler.schedule.search import choose
from distgemm.compiler.target import Target
from distgemm.ir.operations import Multiply
from distgemm.ir.program import Program
from distgemm.problem.problem import Problem


@dataclass(frozen=True)
class Compilation:
    """One rank's program, and what its kernels have to know."""

    schedule: Schedule
    lowered: Program  # before its products were fitted to the kernels
    program: Program
    config: KernelConfig
    rules: Rules

    @property
    def products(self) -> Iterator[Multiply]:
        return (each.operation for each in self.program.instructions if isinstance(each.operation, Multiply))

    @property
    def kernel(self) -> str:
        """The name of the kernel for the first product, if there is any."""
        return next(map(self.rules.kernel_name, self.products), "")

    @property
    def borrowed_bytes(self) -> int:
        """The most that a kernel takes beside the workspace."""
        return max(map(self.rules.borrowed_bytes, self.products), default=0) if self.config.may_emulate else 0


def compile(
    problem: Problem,
    target: Target,
    rank: int = 0,
    schedule: Schedule | None = None,
    alignments: Alignments | None = None,
    rules_of: Callable[[KernelConfig], Rules] | None = None,
    moving_bytes: int = 0,
) -> Compilation:
    """The program of one rank.

    `schedule` is the result of `choose`, where that is shared among ranks. A live engine passes `rules_of`, since
    its library may refuse more than the target tells. `moving_bytes` is the most that any rank's moves take, where
    this rank stands for them all.
    """
    schedule = schedule or choose(problem, target).schedule
    config = kernel_config(problem, target, alignments or {})
    rules = (rules_of or partial(rules_for, target.machine))(config)

    def fitted(lowered: Program) -> Compilation:
        others = max(moving_bytes - lowered.workspace_bytes, 0)
        program = fit(lowered, problem, target, schedule.largest_tile, config, rules, others)
        return Compilation(schedule, lowered, program, config, rules)

    if rules.has_block_scaling and problem.is_scaled_fp8:
        with suppress(NeedsConversion):  # both lowerings have the same transfers, so each rank decides alone
            return fitted(ScaledLowering(problem, schedule, rank).run())
    return fitted(lower(problem, schedule, rank))


def fit(
    lowered: Program,
    problem: Problem,
    target: Target,
    tile: Sequence[int],
    config: KernelConfig,
    rules: Rules,
    others: int = 0,
) -> Program:
    """The last pass, where a template's program joins. `others` is bytes of the limit to leave free."""

    def refusal(buffers: int) -> Exception:
        return need_of(problem, tuple(tile), target).refusal(buffers)

    shared = (problem.a, problem.b) if lowered.rank in problem.shared_factors else ()
    origins = {ref.buffer: ref.view.offset for each in shared if (ref := each.refs[lowered.rank])}
    return legalize(lowered, rules, target.memory_limit, config.workspace + others, refusal, origins)


@singledispatch
def kernel_config(problem: Problem, target: Target, alignments: Alignments) -> KernelConfig:
    workspace = kernel_allowance(problem.options, target)
    config = KernelConfig(problem.precision, problem.options, alignments, workspace, target.memory_limit)
    return config._replace(may_emulate=may_emulate(problem, target.machine))
