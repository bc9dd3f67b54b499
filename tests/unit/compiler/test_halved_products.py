"""What a triangle or a Gram product saves, counted in the programs of large products that are never run."""

from math import prod

import numpy as np
import pytest

import distgemm as dg
from distgemm.cluster.machine import CPU_CORES, H100_NODES
from distgemm.compiler.dry_run import imagined_calls
from distgemm.compiler.pipeline import compile
from distgemm.compiler.schedule.search import choose
from distgemm.compiler.target import Target
from distgemm.ir.operations import Multiply, MultiplyGram
from distgemm.problem import elements as el
from distgemm.problem.call import ScalarKinds, Settings
from distgemm.problem.product import build_problem

WHOLE, ROWS, CYCLIC = dg.Replicated(), dg.Sharded(0), dg.BlockCyclic((2, 2), (256, 256))


def counts(machine, ranks, k, n, layout, out, type_=el.FLOAT64, gram=False, **options):
    """For AᴴB: each rank's terms, and the most bytes that one receives."""
    options = dg.MatmulOptions(conjugate_transpose_a=True, compute_type=f"{8 * type_.real.size}f", **options)
    settings, arrays = Settings(layout, layout, out, out, options), dict.fromkeys("ab", ((k, n), type_))
    calls = imagined_calls(arrays, settings, ScalarKinds(), ranks, machine.has_device)
    problem = build_problem([call._replace(shares_factors=gram) for call in calls], machine.has_device)
    target = Target(machine, np.zeros(ranks, int), 1 << 36)
    schedule = choose(problem, target).schedule
    programs = [compile(problem, target, rank, schedule).program for rank in range(ranks)]
    products = [[op for op, *_ in each.instructions if isinstance(op, Multiply)] for each in programs]
    terms = np.array([sum(prod(each.extents) for each in own) for own in products])
    return terms, max(each.bytes_received for each in programs)


@pytest.mark.parametrize(("machine", "n"), [(CPU_CORES, 2048), (H100_NODES, 16384)], ids=["cpu", "gpu"])
@pytest.mark.parametrize(
    ("layout", "out", "deepness", "fill"),
    [(WHOLE, WHOLE, 1, "lower"), (ROWS, WHOLE, 16, "upper"), (CYCLIC, CYCLIC, 1, "lower")],
    ids=["whole", "k", "cyclic"],
)
def test_a_triangle_is_half_the_work_on_every_rank_and_half_the_traffic(machine, n, layout, out, deepness, fill):
    terms, received = counts(machine, 4, deepness * n, n, layout, out, fill=fill)
    assert terms.max() <= 0.66 * deepness * n**3 / 4 and terms.sum() <= 0.6 * deepness * n**3
    if out is WHOLE:
        assert received <= 0.6 * counts(machine, 4, deepness * n, n, layout, out)[1]


@pytest.mark.parametrize(
    ("machine", "k", "n", "type_", "least", "most"),
    [
        (H100_NODES, 8192, 8192, el.FLOAT64, 0.5, 0.57),
        (H100_NODES, 500_000, 1024, el.COMPLEX128, 0.5, 0.63),
        (H100_NODES, 1024, 1024, el.FLOAT64, 1, 1),  # more launches would cost what they save
        (H100_NODES, 10**6, 32, el.FLOAT64, 1, 1),
        (CPU_CORES, 2000, 1000, el.COMPLEX64, 0.5, 0.63),
        (CPU_CORES, 2000, 1000, el.FLOAT64, 1, 1),  # which NumPy halves by itself
    ],
)
def test_a_gram_product_is_halved_where_that_pays(machine, k, n, type_, least, most):
    assert least <= counts(machine, 1, k, n, WHOLE, WHOLE, type_, gram=True)[0][0] / (k * n * n) <= most
    assert counts(machine, 1, k, n, WHOLE, WHOLE, type_)[0][0] == k * n * n


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_large_gram_product_is_emulated_by_halves_within_any_limit(batch, is_scaled):
    settings = Settings(options=dg.MatmulOptions(conjugate_transpose_a=True))
    arrays = dict.fromkeys("ab", ((*batch, 16384, 6000), el.COMPLEX64))
    (call,) = imagined_calls(arrays, settings, ScalarKinds(alpha_is_one=not is_scaled), 1, True)
    problem = build_problem([call._replace(shares_factors=True)], True)
    for mebibytes in (1200, 1500, 1800, 2200, 8000):
        compiled = compile(problem, Target(H100_NODES, np.zeros(1, int), mebibytes << 20))
        assert compiled.kernel == "emulated"
        assert compiled.program.workspace_bytes + compiled.borrowed_bytes <= mebibytes << 20
    assert [type(each) for each in compiled.products] == [MultiplyGram]
