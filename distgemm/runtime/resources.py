"""What file jobs and diagnostics may know of a context and of a plan. None of it is public."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from distgemm.backends.cpu.engine import available_host_bytes
from distgemm.problem.problem import Problem
from distgemm.runtime.context import Context
from distgemm.runtime.executable import Report


class Resources:
    """The ranks, engine, machine model and memory of a context."""

    def __init__(self, context: Context) -> None:
        self._dispatcher = context._dispatcher
        planner = self._dispatcher.planner
        self.team = planner.team
        self.engine = planner.engine
        self.transport = planner.transport
        self.machine = planner.machine
        self.nodes = planner.nodes  # the number of each rank's node
        self.sharers = planner.sharers  # how many ranks draw on this rank's memory
        self.memory_limit = planner.memory_limit

    def host_bytes(self) -> int:
        """The free host memory that each rank can count on, beside the others on its node. Collective."""
        neighbours = int((self.nodes == self.nodes[self.team.rank]).sum())
        return min(self.team.allgather_checked(lambda: available_host_bytes() // neighbours))

    @contextmanager
    def limited_to(self, memory_limit: int) -> Iterator[None]:
        """Plans that are made meanwhile get this memory limit. All ranks must give the same one."""
        planner = self._dispatcher.planner
        self._dispatcher.planner = replace(planner, memory_limit=memory_limit)
        try:
            yield
        finally:
            self._dispatcher.planner = planner


def report_of(plan: Any) -> Report:
    """The report on the latest call of an open plan, or on a context's latest call without a plan."""
    cache: Any = plan._dispatcher.cache if isinstance(plan, Context) else plan._cache
    report: Report = cache.latest.report
    return report


def problem_of(plan: Any) -> Problem:
    """The problem of an open plan's latest call."""
    problem: Problem = plan._cache.latest.report.problem
    return problem
