"""Tensor contractions of quantum chemistry and spectral elements, beside `torch.einsum`."""

from math import prod

import torch

import distgemm as dg
from benchmarks import gpu
from benchmarks.harness import against_best_peer

# The subscripts, the indices that have each extent, and the target.
CASES = (
    ("abcd,cdij->abij", {96: "abcd", 24: "ij"}, 0.97),
    ("aebf,dfce->abcd", {72: "abcdef"}, 0.97),
    ("ec,abed->abcd", {96: "abcde"}, 2.4),
    ("bda,dc->abc", {384: "abd", 24: "c"}, 4),
    ("dega,gfbc->abcdef", {24: "afg", 16: "bcde"}, 2),
    ("jl,eilk->eijk", {100_000: "e", 8: "ijkl"}, 3.5),
)


def contraction(subscripts, indices, target):
    extents = {index: extent for extent, each in indices.items() for index in each}
    *inputs, output = ([extents[index] for index in term] for term in subscripts.replace("->", ",").split(","))
    (a, b), d = (gpu.random(shape, torch.float64) for shape in inputs), gpu.poisoned(output, torch.float64)

    def peer():
        return torch.einsum(subscripts, a, b).contiguous()

    with dg.plan_einsum(subscripts, a, b, out=d, options=gpu.queued()) as plan:
        plan(a, b, out=d)
        due = peer()
        error = float(torch.linalg.vector_norm(d - due) / torch.linalg.vector_norm(due))
        assert error < 1e-13, f"wrong result: relative error {error:.2e}"
        facts = {"error": error, "kernel": plan.stats.kernel, "type": "float64"}
        times = gpu.race_on_device({"distgemm": lambda: plan(a, b, out=d), "PyTorch": peer})
    sizes = "; ".join(f"{', '.join(each)} = {extent:,}" for extent, each in indices.items())
    work, nbytes = 2 * prod(extents.values()), a.nbytes + b.nbytes + d.nbytes
    problem = f"float64 `{subscripts}`, {sizes}"
    return against_best_peer("einsum", problem, times, target, flops=work, nbytes=nbytes, facts=facts)


def einsum():
    for case in CASES:
        yield contraction(*case)


ROWS = {"einsum": einsum}
