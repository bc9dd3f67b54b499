"""A template that is filled in is the very program that compiling in full gives."""

import numpy as np
import pytest
from support.simulator import read_calls
from support.sized_calls import Kind

from distgemm.cluster.machine import CPU_CORES, H100_NODES
from distgemm.compiler.pipeline import compile
from distgemm.compiler.target import Target
from distgemm.compiler.template import Reach, Template, template_key
from distgemm.errors import ArgumentError
from distgemm.layout.view import View
from distgemm.problem.call import ArraySpec, ByRole, Call, ScalarKinds, Settings
from distgemm.problem.product import build_problem


def compiled(kind, size_seed, machine=CPU_CORES):
    """The operands are on the host."""
    calls = [call for call, _ in read_calls([kind.arguments(size_seed, rank)[0] for rank in range(kind.ranks)])]
    problem, target = build_problem(calls, machine.has_device), Target(machine, np.zeros(kind.ranks, int), 1 << 30)
    return calls, problem, target, compile(problem, target, kind.ranks - 1)


@pytest.mark.parametrize("machine", [CPU_CORES, H100_NODES], ids=["cpu", "gpu"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_other_sizes_give_the_program_of_a_full_compilation(ranks, machine):
    compared = 0
    for seed in range(80):
        kind = Kind(seed, ranks)
        calls, problem, target, first = compiled(kind, 0, machine)
        template = Template.of(problem, target, first.schedule, first.lowered, calls)
        later_calls, later_problem, _, later = compiled(kind, 1, machine)
        if template and template_key(later_calls[-1]) == template_key(calls[-1]):
            filled = template.fill(later_calls[-1].specs)
            assert later.schedule.is_stationary and filled.lowered == later.lowered, kind
            assert filled.new_array == later_problem.result.new_arrays[-1], kind
            compared += 1
    assert compared >= 60


def test_a_template_ends_where_host_operands_are_worth_a_search(monkeypatch):
    outcomes = set()
    for seed in range(12):
        kind = Kind(seed, 1)
        calls, problem, target, first = compiled(kind, 0, H100_NODES)
        template = Template.of(problem, target, first.schedule, first.lowered, calls)
        later_calls, later, *_ = compiled(kind, 1, H100_NODES)
        nbytes = sum(each.refs[0].nbytes for each in (*later.inputs, *later.unread, later.d))
        for limit in (nbytes - 1, nbytes) if template else ():
            with monkeypatch.context() as patch:
                patch.setattr("distgemm.compiler.schedule.stationary._LARGEST_UNHIDDEN_BYTES", limit)
                is_stationary = compiled(kind, 1, H100_NODES)[-1].schedule.is_stationary
                outcomes.add((limit == nbytes, is_stationary, bool(template.fill(later_calls[0].specs))))
    assert outcomes == {(True, True, True), (False, False, False)}


def test_one_rank_shares_a_template_among_the_orders_of_axes_in_memory():
    compared = 0
    for seed in range(120):
        kind = Kind(seed, 1)
        calls, problem, target, first = compiled(kind, 0)
        template = Template.of(problem, target, first.schedule, first.lowered, calls)
        other = Kind(seed + 1000, 1)
        kind.orders, kind.pads = other.orders, other.pads
        later_calls, later_problem, _, later = compiled(kind, 1)
        if template and template.reach:
            assert template_key(later_calls[0], template.reach) == template_key(calls[0], template.reach)
            filled = template.fill(later_calls[0].specs)
            assert (filled.lowered, filled.new_array) == (later.lowered, later_problem.result.new_arrays[0]), kind
            compared += 1
    assert compared >= 60


def random_matrices(random, ndims, has_out):
    """One rank's call, with single, repeating and sometimes unfitting axes, and lazily conjugated factors."""
    *batch, m, n, k = random.choice([1, 1, 2, 3, 5], 5).tolist()
    specs = {}
    for role, ndim, sides in zip(
        ("a", "b", "c", "out"), (*ndims, max(ndims[:2]) * has_out), ((m, k), (k, n), (m, n), (m, n))
    ):
        if ndim:
            shape = [*batch, *sides][-ndim:]
            shape = [x if random.random() < 0.93 else int(random.choice([1, 1, 1, 4])) for x in shape]
            view = View.dense(tuple(shape), tuple(random.permutation(ndim).tolist()))
            keeps = [random.random() < (0.97 if x > 1 else 0.2) for x in shape]
            view = view._replace(strides=tuple(stride * kept for stride, kept in zip(view.strides, keeps)))
            specs[role] = ArraySpec("complex64", 8, view, conjugated=role in "ab" and bool(random.integers(2)))
    return Call(Settings(), ByRole(**specs), ScalarKinds(beta_is_zero=not ndims[2]))


@pytest.mark.parametrize("ndims", [(2, 2, 0), (3, 3, 3), (2, 4, 2), (4, 3, 0)], ids=str)
def test_one_rank_shares_a_template_among_all_plain_matrices(ndims):
    target, compared, refused = Target(CPU_CORES, np.zeros(1, int), 1 << 30), 0, 0
    for has_out in (False, True):
        random, template = np.random.default_rng([*ndims, has_out]), None
        for _ in range(60):
            call = random_matrices(random, ndims, has_out)
            try:
                problem = build_problem([call], False)
            except ArgumentError:
                assert not template or template.fill(call.specs) is None, call
                refused += 1
                continue
            full = compile(problem, target)
            if template:
                filled = template.fill(call.specs)
                assert (filled.lowered, filled.new_array) == (full.lowered, problem.result.new_arrays[0]), call
                compared += 1
            template = Template.of(problem, target, full.schedule, full.lowered, [call])
            assert template.reach is Reach.ANY_MATRICES
    assert compared > 40 and refused > 5
