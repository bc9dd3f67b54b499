"""Every rank holds A and B, multiplies its share, and gets all of D.

mpirun -n 4 python examples/01_first_product.py
"""

import numpy as np

import distgemm as dg

random = np.random.default_rng(0)  # the same seed on every rank, because the inputs are replicated
a, b = random.standard_normal((600, 400)), random.standard_normal((400, 500))

with dg.Context() as context, dg.plan(a, b, comm=context) as plan:
    d = plan(a, b)
    assert np.allclose(d, a @ b)
    if context.rank == 0:
        print(plan.explain())
