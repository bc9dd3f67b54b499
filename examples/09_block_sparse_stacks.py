"""A block-sparse product from a stack: the list of pairs of blocks that meet, and the block that each adds into.

mpirun -n 4 python examples/09_block_sparse_stacks.py
"""

import numpy as np

import distgemm as dg

random = np.random.default_rng(0)
sides = random.choice([5, 13, 23], 40)  # basis functions on each atom
edges = np.append(0, sides.cumsum())
has_a, has_b = random.random((2, 40, 40)) < 0.2

with dg.Context() as context:
    # The blocks that exist lie one after another. C is a dense matrix.
    a_sizes, b_sizes = (np.outer(sides, sides) * has for has in (has_a, has_b))
    a_starts, b_starts = (sizes.cumsum().reshape(40, 40) - sizes for sizes in (a_sizes, b_sizes))
    a, b, c = random.random(a_sizes.sum()), random.random(b_sizes.sum()), np.zeros((edges[-1], edges[-1]))

    i, k, j = np.nonzero(has_a[:, :, None] & has_b[None, :, :])
    places = {"a_offset": a_starts[i, k], "b_offset": b_starts[k, j], "c_offset": edges[i] * len(c) + edges[j]}
    dg.gemm(dg.GroupedDesc(sides[i], sides[j], sides[k], ldc=len(c), **places), a, b, c, comm=context)

    def dense(values, sizes, starts):
        def block(i, j):
            own = values[starts[i, j] :][: sizes[i, j]]
            return own.reshape(sides[i], sides[j]) if len(own) else np.zeros((sides[i], sides[j]))

        return np.block([[block(i, j) for j in range(40)] for i in range(40)])

    assert np.allclose(c, dense(a, a_sizes, a_starts) @ dense(b, b_sizes, b_starts))
    if context.rank == 0:
        print(f"{len(i)} products of blocks made a matrix of {c.shape}")
