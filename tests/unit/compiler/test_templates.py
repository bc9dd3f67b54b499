"""A template that is filled in is the very program that compiling in full gives."""

import numpy as np
import pytest
from support.simulator import read_calls
from support.sized_calls import Kind

from distgemm.cluster.machine import CPU_CORES
from distgemm.compiler.pipeline import compile
from distgemm.compiler.target import Target
from distgemm.compiler.template import Template, template_key
from distgemm.problem.product import build_problem


def compiled(kind, size_seed):
    calls = [call for call, _ in read_calls([kind.arguments(size_seed, rank)[0] for rank in range(kind.ranks)])]
    problem, target = build_problem(calls, False), Target(CPU_CORES, np.zeros(kind.ranks, int), 1 << 30)
    return calls, problem, target, compile(problem, target, kind.ranks - 1)


@pytest.mark.parametrize("ranks", [1, 3])
def test_other_sizes_give_the_program_of_a_full_compilation(ranks):
    compared = 0
    for seed in range(80):
        kind = Kind(seed, ranks)
        calls, problem, target, first = compiled(kind, 0)
        template = Template.of(problem, target, first.schedule, first.lowered, calls)
        later_calls, later_problem, _, later = compiled(kind, 1)
        if template and template_key(later_calls[-1]) == template_key(calls[-1]):
            filled = template.fill(later_calls[-1].specs)
            assert later.schedule.is_stationary and filled.lowered == later.lowered, kind
            assert filled.new_array == later_problem.result.new_arrays[-1], kind
            compared += 1
    assert compared >= 60


def test_one_rank_shares_a_template_among_the_orders_of_axes_in_memory():
    compared = 0
    for seed in range(120):
        kind = Kind(seed, 1)
        calls, problem, target, first = compiled(kind, 0)
        template = Template.of(problem, target, first.schedule, first.lowered, calls)
        other = Kind(seed + 1000, 1)
        kind.orders, kind.pads = other.orders, other.pads
        later_calls, later_problem, _, later = compiled(kind, 1)
        if template and template.suits_any_order:
            assert template_key(later_calls[0], any_order=True) == template_key(calls[0], any_order=True)
            filled = template.fill(later_calls[0].specs)
            assert (filled.lowered, filled.new_array) == (later.lowered, later_problem.result.new_arrays[0]), kind
            compared += 1
    assert compared >= 60
