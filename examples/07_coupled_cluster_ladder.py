"""The ladder term of coupled cluster, R[a,b,i,j] += ½ Σ V[a,b,c,d] · T[c,d,i,j], with no rank holding V whole.

mpirun -n 4 python examples/07_coupled_cluster_ladder.py
"""

import numpy as np
from mpi4py import MPI

import distgemm as dg

VIRTUAL, OCCUPIED, AUXILIARY = 30, 6, 40
random = np.random.default_rng(0)  # the same numbers on every rank
fitted = random.normal(size=(AUXILIARY, VIRTUAL, VIRTUAL))  # density-fitted integrals
amplitudes = random.normal(size=(VIRTUAL, VIRTUAL, OCCUPIED, OCCUPIED))
residual = random.normal(size=amplitudes.shape)

# Each rank builds its own stripe of the four-index integrals.
V = dg.einsum("Qac,Qbd->abcd", dg.distribute(fitted, dg.Sharded(1)), fitted, out_layout=dg.Sharded(0))
T = dg.distribute(amplitudes, dg.Sharded(2))
R = dg.distribute(residual.copy(), dg.Sharded(0))

# V is sharded on an index of the result, so it stays where it is, and only T travels.
with dg.plan_einsum("abcd,cdij->abij", V, T, out=R, alpha=0.5, beta=1) as ladder:
    ladder(V, T, out=R)
    received = ladder.stats.bytes_received
assert received <= amplitudes.nbytes

due = residual + 0.5 * np.einsum("Qac,Qbd,cdij->abij", fitted, fitted, amplitudes, optimize=True)
assert np.allclose(R.gather(), due)
if MPI.COMM_WORLD.rank == 0:
    print(f"V has {8 * VIRTUAL**4:,} bytes, T {amplitudes.nbytes:,}, and the busiest rank received {received:,}")
