"""What the plan cache holds: one rank's executor, and what a call has to know to run it."""

import cmath
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from distgemm.compiler.explain import Stats
from distgemm.errors import ArgumentError
from distgemm.problem.call import ArraySpec
from distgemm.problem.elements import ElementType
from distgemm.problem.precision import Precision
from distgemm.problem.problem import Problem
from distgemm.problem.result import Result
from distgemm.runtime.arguments import as_scalar
from distgemm.runtime.executor import Executor
from distgemm.runtime.replicas import Replica

Scalars = tuple[complex, complex, complex]  # alpha, beta, and the gain after the activation
Run = Callable[[Executor], None]


@dataclass(frozen=True)
class Report:
    """What a plan tells about itself."""

    stats: Stats
    result: Result | None  # None for a grouped product
    problem: Problem | None = None  # None for that, and for a redistribution
    explain: Callable[[Stats], str] = str
    predict: Callable[[], float] = float  # the modelled seconds of a call


@dataclass(slots=True, eq=False)
class Executable:
    executor: Executor
    precision: Precision | None
    new_array: ArraySpec | None  # the result that this rank allocates
    anyone_allocates: bool  # in every call, so that the ranks must agree that it worked
    replicas: list[Replica]
    operand_bytes: int  # of the arrays that a call on this rank keeps alive
    has_host_operands: bool
    report: Report
    # Where the program depends on the data: collective, given the stream, the call's owners and a way to run others.
    select: "Callable[[int, list[Any], Run], Executable] | None" = None
    resizable: Any = None  # the planner's means to make one for other sizes
    has_run: bool = False
    has_quick_key: bool = False
    epoch: int = -1  # of the workspace, when it was last known to fit on every rank
    scalars: Scalars | None = field(default=None, init=False)  # as last given

    @property
    def stats(self) -> Stats:
        """With the kernel that this rank's first guarded product had in the latest call."""
        stats, outcomes = self.report.stats, self.executor.frame.outcomes
        return replace(stats, kernel=outcomes[0].kernel) if outcomes and stats.kernel == "emulated" else stats

    @property
    def outcomes(self) -> list[str]:
        """In words, what ran for this rank's guarded products in the latest call, and why."""
        counts = Counter(self.executor.frame.outcomes).items()
        return [f"{count} product(s) ran as {kernel}: {reason}" for (kernel, reason), count in counts]

    def set_scalars(self, scalars: Scalars) -> None:
        if self.precision:
            frame, scale = self.executor.frame, self.precision.scale
            alpha, beta, gain = scalars
            gain = _rounded(gain, "d_scale", self.precision.finish)
            # In one statement, so that a refusal leaves the frame as `self.scalars` says.
            frame.alpha, frame.beta, frame.gain = _rounded(alpha, "alpha", scale), _rounded(beta, "beta", scale), gain
        self.scalars = scalars


@lru_cache(maxsize=64)
def _rounded(value: complex, name: str, type_: ElementType) -> complex:
    if value.imag and not type_.is_complex:
        raise ArgumentError(
            f"{name} is {value}, but the result or scale_type is real; pass complex operands or a complex type_d"
        )
    if type_.is_integer:
        if not abs(value) <= type_.largest or value != int(value.real):
            raise ArgumentError(f"{name} is {value}, but scale_type is int32; set scale_type='float64'")
        return int(value.real)
    value = as_scalar(value + 0, name)  # the cache takes −0 for 0, so both become 0
    with np.errstate(all="ignore"):
        rounded: complex = type_.dtype.type(value).item()
    if (cmath.isfinite(value) and not cmath.isfinite(rounded)) or (value and not rounded):
        raise ArgumentError(f"{name} is {value}, beyond the range of {type_}; set a wider scale_type")
    return rounded
