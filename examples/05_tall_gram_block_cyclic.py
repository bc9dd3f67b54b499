"""The overlap matrix ΨᴴΨ of wave functions held in uneven stripes, delivered block-cyclic for ScaLAPACK.

mpirun -n 4 python examples/05_tall_gram_block_cyclic.py
"""

import numpy as np

import distgemm as dg

bands, block = 48, 8


def stripe(rank):
    """Every third rank has no plane waves at all."""
    return np.random.default_rng(rank).standard_normal((5000 * ((rank + 2) % 3), bands, 2)).view(complex)[..., 0]


with dg.Context() as context:
    rows = 2 if context.size % 2 == 0 else 1
    cyclic, stripes = dg.BlockCyclic((rows, context.size // rows), (block, block)), dg.Sharded("k")
    psi, options = stripe(context.rank), dg.MatmulOptions(conjugate_transpose_a=True)
    with dg.plan(
        psi, psi, a_layout=stripes, b_layout=stripes, out_layout=cyclic, options=options, comm=context
    ) as plan:
        overlap = plan(psi, psi)

    whole = dg.redistribute(overlap, cyclic, dg.Root(), comm=context)
    if context.rank == 0:
        assert np.allclose(whole, sum(each.conj().T @ each for each in map(stripe, range(context.size))))
        print(f"collectives: {plan.stats.collectives}; a rank received at most {plan.stats.bytes_received} bytes")
