"""A strided-batched product in flat buffers, described as for QUDA's blasGEMMQuda and split over the ranks.

mpirun -n 4 python examples/03_quda_batched.py
"""

import numpy as np
from mpi4py import MPI

from distgemm.quda import QudaBLASParam, blas_gemm

n, batch, offset = 12, 1000, 16
random = np.random.default_rng(0)
a, b = random.standard_normal((2, offset + batch * n * n, 2)).view(complex)[..., 0]
c = np.zeros(batch * n * n, complex)

param = QudaBLASParam(
    trans_b="C", m=n, n=n, k=n, lda=n, ldb=n, ldc=n, a_offset=offset, b_offset=offset, batch_count=batch, data_type="Z"
)
blas_gemm(a, b, c, param, comm=MPI.COMM_WORLD)  # without `comm`, each rank would multiply alone

x, y = a[offset:].reshape(batch, n, n), b[offset:].reshape(batch, n, n)
assert np.allclose(c.reshape(batch, n, n), x @ y.conj().swapaxes(1, 2))
if MPI.COMM_WORLD.rank == 0:
    print(f"{batch} products of {n} x {n} complex matrices are right")
