"""Verification of a distributed product in O(n²) work, by Freivalds' method."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from distgemm.comm.team import Team
from distgemm.compiler.explain import Stats
from distgemm.layout.indices import Shape
from distgemm.problem.problem import Problem
from distgemm.verify.freivalds import FreivaldsCheck
from distgemm.verify.projection import Shard


class Verdict(NamedTuple):
    """What verification found, the same on every rank."""

    error: float  # an estimate of the relative Frobenius error
    failure: str | None


class Outcome(NamedTuple):
    """A product that has been run and timed, with its verdict if it was verified."""

    stats: Stats
    extents: Shape
    seconds: float
    tflops: float
    verdict: Verdict | None

    @property
    def failure(self) -> str | None:
        return self.verdict.failure if self.verdict else None


def verify(
    team: Team,
    problem: Problem,
    inputs: Mapping[str, Shard],
    result: Shard,
    scalars: Mapping[str, Any],
    k_step: int | None = None,
) -> Verdict:
    """The verdict on a result. Collective. Memory grows with its rows and columns, and with `k_step`, by default k."""
    if 0 in problem.extents[:-1]:
        return Verdict(0.0, None)
    with np.errstate(all="ignore"):
        error, excess = FreivaldsCheck(team, problem, inputs, scalars).run(result, k_step or problem.extents[-1])
    errors, excesses = zip(*team.allgather_checked(lambda: (error, excess), "verification"))
    if not np.isfinite(excesses).all():
        return Verdict(float("nan"), "verification failed: the result or an input holds NaN or infinity")
    if max(excesses) > 1:
        return Verdict(
            max(errors), f"verification failed: a row's error is {max(excesses):.3g} times what rounding explains"
        )
    return Verdict(max(errors), None)
