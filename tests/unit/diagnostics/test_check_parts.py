"""The oracle, the sizes and the search for outliers of `check`, on machines that no test has."""

from itertools import combinations
from math import prod

import numpy as np
import pytest
from support.simulated_einsums import contraction_of

import distgemm as dg
from distgemm.backends.cuda.kernels import wgmma
from distgemm.backends.kernel_list import OWN_KERNELS
from distgemm.cluster.machine import H100_NODES
from distgemm.compiler.dry_run import dry_run, imagined_calls
from distgemm.diagnostics.check import oracle
from distgemm.diagnostics.check.cases import Budget, ProductCase, cases
from distgemm.diagnostics.check.local_cases import CONTRACTION, local_cases
from distgemm.diagnostics.check.outliers import pairings, slow_links, slow_ranks
from distgemm.diagnostics.generated import GeneratedProduct
from distgemm.grouped.forms import Described
from distgemm.grouped.kernels.cuda import design
from distgemm.grouped.operations import MultiplyBlocks
from distgemm.grouped.runs import as_runs
from distgemm.layout.view import View
from distgemm.problem import elements as el
from distgemm.problem.call import ScalarKinds, Settings
from distgemm.problem.precision import resolve_precision
from distgemm.problem.refs import Ref

NODES = ["n0"] * 4 + ["n1"] * 4


def whole(table, shape, dtype):
    return oracle.piece_of(table, [*map(np.arange, shape)], np.dtype(dtype))


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_the_oracle_is_exact_and_notices_tf32(dtype):
    batch, m, n, k = 6, 130, 120, 700
    tables = oracle.product_tables((batch, m, n, k), dtype == "complex64", 24)
    a, b, right = (whole(table, (batch, *sides), dtype) for table, sides in zip(tables, ((m, k), (k, n), (m, n))))
    assert oracle.error_of(a @ b, right) == 0
    assert oracle.error_of((a.view(np.uint32) & 0xFFFFE000).view(dtype) @ b, right) > 0
    assert oracle.error_of(np.roll(right, 64, 1), right) > 0.1
    assert oracle.error_of(right * np.nan, right) == oracle.error_of(right[1:], right) == np.inf


def test_every_addend_counts():
    table = oracle.moved_table()
    addends = [oracle.addend(table, rank, 5) for rank in range(5)]
    assert np.array_equal(sum(addends), table) and all(each.any() for each in addends)


def kernel_of_the_contraction():
    subscripts, *shapes = CONTRACTION
    settings = Settings(contraction=contraction_of(subscripts, *shapes))
    arrays = {role: (shape, el.FLOAT64) for role, shape in zip("ab", shapes)}
    return dry_run(imagined_calls(arrays, settings, ScalarKinds(), 1, True), H100_NODES, None).stats.kernel


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize("entry", OWN_KERNELS, ids=lambda entry: entry.name)
def test_each_kernel_has_a_case_that_it_wins(entry, ranks):
    if not entry.example:
        assert kernel_of_the_contraction() == entry.name
        return
    type_, (batch, *sides) = entry.example
    layouts = dict.fromkeys(("a_layout", "b_layout", "out_layout"), dg.Sharded(0))
    product = GeneratedProduct((ranks * batch, *sides), type_, Settings(**layouts, split="batch"))
    assert product.dry_run(ranks, H100_NODES, None).stats.kernel == entry.name


def test_the_grouped_cases_reach_each_kernel_for_tables():
    reached = {}
    for case in local_cases():
        if case.name.startswith("grouped"):
            type_, (desc,) = el.element_type(case.right.dtype), case.plan.args
            refs = (Ref(role, type_, View.dense(x.shape)) for role, x in zip("abc", (*case.factors, case.right)))
            products = Described(desc).products(*refs, dg.MatmulOptions())
            if (runs := as_runs(products, False)) and wgmma.takes(runs, dict.fromkeys("abc", 16)):
                reached[type_.name] = ["wgmma"]
            else:
                precision = resolve_precision(type_, type_, None, dg.MatmulOptions())
                grids = design(MultiplyBlocks(products, False), precision, H100_NODES.card).grids
                reached[type_.name] = [grid.source.name for grid in grids]
    both = ["by_blocks", "by_warps"]
    assert reached == {"float64": both, "complex64": both, "bfloat16": ["wgmma"]}


def test_a_ranks_work_does_not_grow_with_the_job():
    budget = Budget(H100_NODES, 10e-3, 128 << 20)
    for case in cases(budget, (64, 64)):
        assert case.plain.nbytes <= 2.1 * budget.operand_bytes, case.name
        if isinstance(case, ProductCase):
            assert prod(case.extents[-2:]) <= 8192**2, case.name


def test_pairings_reach_all_neighbours_in_few_rounds():
    assert {(rank, rank ^ mask) for mask in pairings(6) for rank in range(6)} >= set(combinations(range(6), 2))
    assert len(pairings(4096)) < 25 and pairings(1) == []


def links(factor):
    """The network is ten times slower than a node's links, which is no fault."""
    pairs = combinations(range(8), 2)
    return {(i, j): (1 if NODES[i] == NODES[j] else 10) * (1 + i / 50) * factor(i, j) for i, j in pairs}


def test_what_stands_out_is_named():
    assert [*slow_ranks([1, 1.2, 0.9, 1.1] * 2, NODES), *slow_links(links(lambda i, j: 1), NODES)] == []
    assert [*slow_ranks([1, 3], NODES)] == ["rank 1 (n0) multiplies 3.0 times slower than the others"]
    (cable,) = slow_links(links(lambda i, j: 3 if (i, j) == (4, 6) else 1), NODES)
    assert "rank 4 (n1) and rank 6 (n1)" in cable and "inside a node" in cable
    (card,) = slow_links(links(lambda i, j: 3 if j == 5 and i < 4 else 1), NODES)
    assert "every link of rank 5 (n1) between nodes" in card
