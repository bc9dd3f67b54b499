"""A tensor-parallel MLP layer in bfloat16: gather then multiply, and multiply then reduce-scatter.

mpirun -n 4 python examples/04_tensor_parallel_mlp.py
"""

import numpy as np
from ml_dtypes import bfloat16

import distgemm as dg

tokens, width, hidden = 256, 128, 512
random = np.random.default_rng(0)
x = random.standard_normal((tokens, width)).astype(bfloat16)
w1 = (random.standard_normal((width, hidden)) / width**0.5).astype(bfloat16)
w2 = (random.standard_normal((hidden, width)) / hidden**0.5).astype(bfloat16)
bias = random.standard_normal(hidden).astype(bfloat16)

with dg.Context() as context:

    def mine(array, axis):
        return np.array_split(array, context.size, axis)[context.rank]

    rows, columns, inner = dg.Sharded("m"), dg.Sharded("n"), dg.Sharded("k")
    gelu = dg.MatmulOptions(epilog="gelu_bias")
    h = dg.matmul(
        mine(x, 0),
        mine(w1, 1),
        bias=bias,
        a_layout=rows,
        b_layout=columns,
        out_layout=columns,
        options=gelu,
        comm=context,
    )
    y = dg.matmul(h, mine(w2, 0), a_layout=inner, b_layout=inner, out_layout=rows, comm=context)

    z = mine(x, 0).astype(float) @ w1.astype(float) + bias.astype(float)
    due = 0.5 * z * (1 + np.tanh((2 / np.pi) ** 0.5 * (z + 0.044715 * z**3))) @ w2.astype(float)
    error = np.linalg.norm(y.astype(float) - due) / np.linalg.norm(due)
    assert error < 0.01
    if context.rank == 0:
        print(f"rank 0 has {y.shape[0]} of {tokens} tokens, with a relative error of {error:.1e}")
