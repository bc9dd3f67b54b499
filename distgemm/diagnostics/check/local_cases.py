"""The cases that are no plain GEMM: grouped products, block scales and a contraction.

Each rank runs them alone, so that every GPU runs their kernels. They are small enough to be multiplied in full, in
the loops that NumPy has for integers.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from distgemm.api import plan, plan_gemm
from distgemm.api.contractions import plan_einsum
from distgemm.diagnostics.check import oracle
from distgemm.diagnostics.check.baseline import PlainWork
from distgemm.diagnostics.check.oracle import Table
from distgemm.grouped.descriptor import GroupedDesc
from distgemm.problem import elements as el
from distgemm.problem.block_scales import BLOCK
from distgemm.problem.elements import ElementType
from distgemm.problem.options import MatmulOptions
from distgemm.quantities import ceil_div

# Its k is short, and the axes of its result interleave those of A and B.
CONTRACTION = "dega,gfbc->abcdef", (9, 13, 7, 11), (7, 23, 7, 9)


class LocalCase(NamedTuple):
    name: str
    plan: Callable[..., Any]  # takes the arrays as a call of the plan does, and `comm`
    factors: tuple[Table, Table]
    scales: dict[str, Table]
    output: str  # the keyword that takes the result
    right: Table
    plain: PlainWork  # a GEMM of about as many operations
    tolerance: float = 0


def local_cases() -> Iterator[LocalCase]:
    random = np.random.default_rng(0)
    # Tiny and larger products take a kernel each, and so do rows in groups of a half type.
    ragged = np.append(random.integers(1, 25, (3, 150)), random.integers(1, 100, (3, 20)), axis=1)
    for type_ in el.FLOAT64, el.COMPLEX64:
        yield _grouped(f"grouped {type_}", type_, *ragged)
    yield _grouped("grouped experts", el.BFLOAT16, *np.broadcast_arrays(random.integers(1, 200, 7), 136, 72))
    yield _block_scales(130, 264, 3 * BLOCK)
    yield _contraction()


def _grouped(name: str, type_: ElementType, m: Table, n: Table, k: Table) -> LocalCase:
    matrices = [oracle.whole_product(extents, type_.is_complex) for extents in zip(m.tolist(), n.tolist(), k.tolist())]
    a, b, right = (np.concatenate([each.ravel() for each in role]).astype(type_.dtype) for role in zip(*matrices))
    side = round(float(np.mean(m * n * k)) ** (1 / 3))
    plain = PlainWork(type_, (len(m), side, side, side))
    return LocalCase(name, partial(plan_gemm, GroupedDesc(m, n, k)), (a, b), {}, "c", right, plain)


def _block_scales(m: int, n: int, k: int) -> LocalCase:
    """A scale for each row's block of terms of A, and for each square block of B."""
    random = np.random.default_rng(0)
    a, b = oracle.small_integers(random, (m, k)), oracle.small_integers(random, (k, n))
    rows, squares = random.integers(1, 5, (m, k // BLOCK)), random.integers(1, 5, (k // BLOCK, ceil_div(n, BLOCK)))
    right = (a * rows.repeat(BLOCK, 1)) @ (b * squares.repeat(BLOCK, 0).repeat(BLOCK, 1)[:, :n])
    return LocalCase(
        "block scales",
        partial(plan, options=MatmulOptions(type_a=el.E4M3, type_b=el.E4M3)),  # CuPy has no fp8
        (a.astype(el.E4M3.dtype), b.astype(el.E4M3.dtype)),
        {"a_scale": rows.astype(np.float32), "b_scale": squares.astype(np.float32)},
        "out",
        right.astype(np.float32),
        PlainWork(el.E4M3, (m, n, k)),
        oracle.FP8_TOLERANCE,
    )


def _contraction() -> LocalCase:
    (subscripts, *shapes), random = CONTRACTION, np.random.default_rng(0)
    a, b = (oracle.small_integers(random, shape) for shape in shapes)
    right, k = np.einsum(subscripts, a, b).astype(float, order="C"), len(b)
    plain = PlainWork(el.FLOAT64, (a.size // k, b.size // k, k))
    factors = a.astype(float), b.astype(float)
    return LocalCase("contraction", partial(plan_einsum, subscripts), factors, {}, "out", right, plain)
