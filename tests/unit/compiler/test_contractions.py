"""Contractions in the simulator: right in any order of the queues, at the predicted cost, and without waste."""

import numpy as np
import pytest
from support.simulated_einsums import contraction_of, run_einsum

from distgemm.cluster.machine import H100_NODES
from distgemm.compiler import pipeline
from distgemm.compiler.dry_run import imagined_calls
from distgemm.compiler.target import Target
from distgemm.ir.operations import Multiply
from distgemm.problem.call import ScalarKinds, Settings
from distgemm.problem.elements import FLOAT64
from distgemm.problem.product import build_problem


@pytest.mark.parametrize("has_device", [False, True])
@pytest.mark.parametrize("ranks", [1, 2, 3, 6])
def test_random_subscripts_layouts_and_steps(ranks, has_device, monkeypatch):
    for seed in range(15):
        monkeypatch.setattr("distgemm.compiler.legalize.contraction._MOST_UNPRICED", (0, 1 << 18)[seed % 2])
        run_einsum(100 * ranks + 2 * seed + has_device, ranks, has_device)


@pytest.mark.parametrize("has_device", [False, True])
def test_contractions_keep_to_a_memory_limit(has_device):
    for seed in range(8):
        finished = run_einsum(seed, 1 + seed % 2, has_device, 40_000, extents=(5, 9, 11))
        assert all(rank.program.workspace_bytes <= 40_000 for rank in finished)


def compiled(text, extents, ranks=1, rank=0, **layouts):
    """The program for row-major float64 operands on H100s."""
    shapes = [tuple(extents[index] for index in term) for term in text.partition("->")[0].split(",")]
    settings = Settings(**layouts, contraction=contraction_of(text, *shapes))
    arrays = {role: (shape, FLOAT64) for role, shape in zip("ab", shapes)}
    problem = build_problem(imagined_calls(arrays, settings, ScalarKinds(), ranks, True), True)
    return pipeline.compile(problem, Target(H100_NODES, np.zeros(ranks, int), 60 << 30), rank)


@pytest.mark.parametrize(
    ("text", "extents", "kernel", "copied"),
    [
        ("abcd,cdij->abij", dict.fromkeys("abcd", 80) | {"i": 20, "j": 20}, "cublaslt", []),
        ("aebf,dfce->abcd", dict.fromkeys("abcdef", 64), "cublaslt", ["a", "b"]),
        ("ec,abed->abcd", dict.fromkeys("abcde", 100), "mid", []),
        ("bda,dc->abc", dict.fromkeys("abd", 400) | {"c": 20}, "cublaslt", []),
        ("jl,eilk->eijk", dict.fromkeys("ijkl", 7) | {"e": 50_000}, "small", []),
        ("dega,gfbc->abcdef", dict.fromkeys("afg", 20) | dict.fromkeys("bcde", 18), "shallow", ["a", "b"]),
        ("abcd,dbe->ace", dict.fromkeys("acd", 200) | {"b": 4, "e": 8}, None, ["b"]),
    ],
)
def test_large_arrays_are_not_copied_where_strides_do(text, extents, kernel, copied):
    compilation = compiled(text, extents)
    operations = [each.operation for each in compilation.program.instructions]
    assert {each.source.buffer for each in operations if hasattr(each, "source")} <= set(copied)
    assert kernel in (None, compilation.kernel)
    products = [each for each in operations if isinstance(each, Multiply)]
    assert not kernel or (len(products) == 1 and products[0].dest.buffer == "out")
