"""P?GEMM, P?SYRK and P?HERK against NumPy. test_scalapack.py runs this on 4 ranks."""

import ctypes
import os
from ctypes import byref, c_int

import numpy as np
import pytest
from c_library import argument, integers, load, transposed
from mpi4py import MPI

pytestmark = pytest.mark.mpi
# As an extension module would load it, with symbols that are not global.
BLACS, OURS = ctypes.CDLL(os.environ["SCALAPACK"]), load("libdistgemm_scalapack.so")


class Grid:
    def __init__(self, ranks):
        ranks, context = np.asfortranarray(ranks, np.intc), c_int()
        BLACS.Cblacs_get(-1, 0, byref(context))
        BLACS.Cblacs_gridmap(byref(context), argument(ranks), len(ranks), *ranks.shape)
        self.context, self.shape = context.value, ranks.shape
        self.place = next(iter(np.argwhere(ranks == MPI.COMM_WORLD.rank)), None)


class Matrix:
    """A random distributed matrix that has room for a submatrix, and that submatrix."""

    def __init__(self, random, grid, extents, dtype):
        self.start = random.integers(0, 8, 2)
        shape = np.maximum(self.start + extents + random.integers(0, 3, 2), 1)
        is_long, block, source = random.integers(2), random.integers(1, 5, 2), random.integers(-1, grid.shape)
        first = random.integers(1, 9, 2) if is_long else block
        self.whole, indices = integers(random, shape, dtype), []
        for side in (0, 1):
            blocks = np.maximum((np.arange(shape[side]) - first[side]) // block[side] + 1, 0)
            owners = (blocks + source[side]) % grid.shape[side]
            indices.append(np.flatnonzero((owners == grid.place[side]) | (source[side] == -1)))
        self.mine, self.ld = np.ix_(*indices), len(indices[0]) + 1 + grid.place[1]
        lld = self.ld if len(indices[1]) else 1
        self.descriptor = np.intc([1 + is_long, grid.context, *shape, *first[: 2 * is_long], *block, *source, lld])
        self.sub = self.whole[tuple(slice(first, first + extent) for first, extent in zip(self.start, extents))]

    def local(self):
        part = self.whole[self.mine]
        array = np.full((self.ld, part.shape[1]), 99, part.dtype, order="F")
        array[: len(part)] = part
        return array


def check_random_product(random, grid):
    letter, ops = random.choice([*"sdcz"]), random.choice([*"NTC"], 2)
    dtype, (m, n, k) = np.dtype("fdFD"["sdcz".index(letter)]), random.integers(0, 14, 3)
    alpha, beta = integers(random, (2, 1), dtype) * (random.random((2, 1)) > 0.2)
    stored = (m, k) if ops[0] == "N" else (k, m), (k, n) if ops[1] == "N" else (n, k), (m, n)
    a, b, c = matrices = [Matrix(random, grid, extents, dtype) for extents in stored]
    due = alpha * transposed(a.sub, ops[0]) @ transposed(b.sub, ops[1]) + beta * c.sub
    for matrix, factor in ((a, alpha), (b, alpha), (c, beta)):
        if not factor:
            matrix.sub[...] = np.nan
    arrays = [each.local() for each in matrices]
    x, y, z = ([array, *np.intc(each.start + 1)[:, None], each.descriptor] for array, each in zip(arrays, matrices))
    spelt = [(op.lower() if random.integers(2) else op).encode() for op in ops]
    arguments = *spelt, *np.intc([[m], [n], [k]]), alpha, *x, *y, beta, *z
    getattr(OURS, f"p{letter}gemm_")(*map(argument, arguments))
    c.sub[...] = due
    for array, matrix in zip(arrays, matrices):
        np.testing.assert_array_equal(array, matrix.local())


def check_random_update(random, grid):
    name, uplo = random.choice(["ssyrk", "dsyrk", "csyrk", "zsyrk", "cherk", "zherk"]), random.choice([*"UL"])
    dtype, (n, k), is_herk = np.dtype("fdFD"["sdcz".index(name[0])]), random.integers(0, 14, 2), "herk" in name
    flipped = "C" if is_herk else "T"
    op = random.choice(["N", flipped])
    alpha, beta = integers(random, (2, 1), np.finfo(dtype).dtype if is_herk else dtype) * (random.random((2, 1)) > 0.2)
    a, c = Matrix(random, grid, (n, k) if op == "N" else (k, n), dtype), Matrix(random, grid, (n, n), dtype)
    factor, triangle = (
        transposed(a.sub, op),
        np.tri(n, dtype=bool)[:: 1 if uplo == "L" else -1, :: 1 if uplo == "L" else -1],
    )
    due = alpha * factor @ transposed(factor, flipped) + beta * c.sub
    if is_herk and (beta != 1 or (alpha and k)):
        np.fill_diagonal(due.imag, 0)
        np.fill_diagonal(c.sub.imag, np.nan)
    arrays = a.local(), c.local()
    x, z = ([array, *np.intc(each.start + 1)[:, None], each.descriptor] for array, each in zip(arrays, (a, c)))
    arguments = uplo.encode(), op.encode(), *np.intc([[n], [k]]), alpha, *x, beta, *z
    getattr(OURS, f"p{name}_")(*map(argument, arguments))
    c.sub[triangle] = due[triangle]
    np.testing.assert_array_equal(arrays[0], a.local())
    np.testing.assert_array_equal(arrays[1], c.local())


def test_a_cholesky_factorisation_updates_through_the_drop_in():
    random, grid = np.random.default_rng(0), Grid(np.arange(4).reshape(2, 2))
    factor = np.tril(integers(random, (20, 20), float), -1) + np.eye(20)
    mine = np.ix_(*(np.flatnonzero(np.arange(20) // 3 % 2 == place) for place in grid.place))
    local, info, one = np.asfortranarray((factor @ factor.T)[mine]), np.intc([9]), np.intc([1])
    descriptor = np.intc([1, grid.context, 20, 20, 3, 3, 0, 0, len(local)])
    arguments = b"L", np.intc([20]), local, one, one, descriptor, info, ctypes.c_size_t(1)
    BLACS.pdpotrf_(*map(argument, arguments))
    BLACS.Cblacs_gridexit(grid.context)
    np.testing.assert_array_equal(np.where(np.tri(20)[mine], local, 0), factor[mine])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n", "corner", "words"), [(8192, 1, "ran as emulated"), (8192, np.nan, "ran as cublaslt"), (9, 1, "ran natively")]
)
def test_the_log_says_whether_a_product_was_emulated(monkeypatch, capfd, n, corner, words):
    monkeypatch.setenv("DISTGEMM_SCALAPACK_LOG", "1")
    grid, random = Grid([[0]]), np.random.default_rng(0)
    if grid.place is None:
        return
    a, b, c = (integers(random, (n, n), np.complex64).T for _ in range(3))
    a[0, 0], one, descriptor = corner, np.intc([1]), np.intc([1, grid.context, n, n, 64, 64, 0, 0, n])
    x, y, z = ([array, one, one, descriptor] for array in (a, b, c))
    arguments = b"N", b"N", *np.intc([[n]] * 3), np.complex64([1]), *x, *y, np.complex64([0]), *z
    OURS.pcgemm_(*map(argument, arguments))
    BLACS.Cblacs_gridexit(grid.context)
    assert words in capfd.readouterr().err
    np.testing.assert_array_equal(c[1::97], a[1::97] @ b)


@pytest.mark.parametrize("seed", range(3))
def test_random_products_on_grids_that_come_and_go(seed):
    """BLACS gives a new grid the number of an old one."""
    random = np.random.default_rng(seed)
    order = random.permutation(4)
    shapes = order.reshape(2, 2), order[::-1].reshape(1, 4), order[:3, None], order[3:, None], order[None, :2]
    grids = [Grid(shapes[each]) for each in random.permutation(len(shapes))]
    for turn in range(18):
        for number, grid in enumerate(grids):
            if grid.place is not None:
                check = check_random_update if turn % 2 else check_random_product
                check(np.random.default_rng([seed, turn, number]), grid)
    for grid in grids:
        if grid.place is not None:
            BLACS.Cblacs_gridexit(grid.context)
