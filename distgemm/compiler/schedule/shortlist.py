"""The few schedules that are worth timing."""

from dataclasses import replace
from itertools import zip_longest
from typing import Any

from distgemm.cluster.machine import Machine, nominal_machine
from distgemm.compiler.cost.schedules import price
from distgemm.compiler.memory import move_budget
from distgemm.compiler.schedule.schedule import Schedule
from distgemm.compiler.schedule.search import PricedSchedule, alternatives, choose
from distgemm.compiler.target import Target
from distgemm.problem.problem import Problem

_MOST_SCHEDULES = 8
_HOPELESS = 4  # times the best price
_SLOW_LINKS = 16


def shortlist(problem: Problem, target: Target) -> list[PricedSchedule]:
    """The search's own choice, and then others that fit the limit, each priced exactly for the target.

    The target's machine may be wrong. So it takes turns with a nominal machine, and with one whose links are slow
    but whose host queues transfers at once.
    """
    first = choose(problem, target)
    if 0 in problem.extents:
        return [first]
    nominal = nominal_machine(target.machine.backend)
    rankings = [_ranking(problem, target, machine) for machine in (target.machine, nominal, _slow_linked(nominal))]
    found, budget = {_identity(first.schedule): first}, move_budget(problem, target)
    for schedule in (each for turn in zip_longest(*rankings) for each in turn if each):
        if len(found) < _MOST_SCHEDULES and _identity(schedule) not in found:
            choice = PricedSchedule(schedule, price(problem, schedule, target, exact=True))
            if choice.memory <= budget:
                found[_identity(schedule)] = choice
    return list(found.values())


def _ranking(problem: Problem, target: Target, machine: Machine) -> list[Schedule]:
    ranked = sorted(alternatives(problem, replace(target, machine=machine)), key=lambda each: each.cost.seconds)
    return [schedule for schedule, cost in ranked if cost.seconds <= _HOPELESS * ranked[0].cost.seconds]


def _slow_linked(machine: Machine) -> Machine:
    return replace(
        machine,
        link_bandwidth=machine.link_bandwidth / _SLOW_LINKS,
        network_bandwidth=machine.network_bandwidth / _SLOW_LINKS,
        switch_bandwidth=0,
        transfer_overhead=0,
    )


def _identity(schedule: Schedule) -> tuple[Any, ...]:
    """What two schedules have in common if they give the same program."""
    tiles = [(axis.parts, axis.choice.tobytes()) for axis in schedule.tiles.axes]
    return schedule.steps, schedule.overlap, schedule.lone_output, *tiles
