"""A mixture-of-experts layer: each rank has its own tokens and some of the experts.

mpirun -n 4 python examples/10_mixture_of_experts.py
"""

import numpy as np

import distgemm as dg

tokens, width, hidden, experts = 200, 32, 64, 8
shared = np.random.default_rng(0)
router = shared.standard_normal((width, experts))
up, down = shared.standard_normal((experts, width, hidden)), shared.standard_normal((experts, hidden, width))

with dg.Context() as context:
    x = np.random.default_rng(1 + context.rank).standard_normal((tokens, width))
    choices = (x @ router).argmax(axis=1)
    order, sizes = np.argsort(choices, kind="stable"), np.bincount(choices, minlength=experts)

    def through(rows, weights):
        mine = np.array_split(weights, context.size)[context.rank]
        return dg.grouped_matmul(rows, mine, sizes, a_layout=dg.Sharded(0), b_layout=dg.Sharded(0), comm=context)

    y = np.empty_like(x)
    y[order] = through(np.maximum(through(x[order], up), 0), down)

    assert np.allclose(y, [np.maximum(token @ up[e], 0) @ down[e] for token, e in zip(x, choices)])
    if context.rank == 0:
        print(f"rank 0 sent {sizes.tolist()} tokens to the experts")
