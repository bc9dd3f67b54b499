"""McWeeny's purification of a density matrix, on block-cyclic Arrays that no rank ever holds whole.

mpirun -n 4 python examples/06_purification.py
"""

import numpy as np
from mpi4py import MPI

import distgemm as dg

world, n = MPI.COMM_WORLD, 200
rows = 2 if world.size % 2 == 0 else 1
cyclic = dg.BlockCyclic((rows, world.size // rows), (16, 16))

# A chain whose sites lie alternately at -1 and +1. Its energies lie within ±3, with a gap around 0.
H = dg.empty((n, n), cyclic)
i, j = H.indices(0)[:, None], H.indices(1)
H.local[...] = (i == j) * (-1.0) ** i - (abs(i - j) == 1)

# P starts with the spectrum of H mapped into [0, 1], and P <- 3 P² - 2 P³ drives it to 0 and 1.
P = dg.empty((n, n), cyclic)
P.local[...] = (i == j) / 2 - H.local / 6
for _ in range(50):
    square = dg.matmul(P, P, out_layout=cyclic)
    error = world.allreduce(np.sum((square.local - P.local) ** 2)) ** 0.5
    if error < 1e-12:
        break
    dg.matmul(square, P, square, alpha=-2, beta=3, out=P)


def trace(X):
    return world.allreduce(X.local[X.indices(0)[:, None] == X.indices(1)].sum())


# The energy of the filled band is known in closed form.
energy = trace(P @ H @ P)
due = -np.sqrt(1 + 4 * np.cos(np.pi * np.arange(1, n // 2 + 1) / (n + 1)) ** 2).sum()
assert error < 1e-12 and np.isclose(trace(P), n / 2) and np.isclose(energy, due, rtol=1e-12)
if world.rank == 0:
    print(f"{n // 2} states are filled, with an energy of {energy:.9f}; rank 0 holds {P.local.shape} of {P.shape}")
