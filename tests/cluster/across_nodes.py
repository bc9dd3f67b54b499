"""Products with every split and several layouts, each compared with NumPy's. Prints the nodes as MPI sees them."""

import socket

import numpy as np
from mpi4py import MPI

import distgemm as dg

world = MPI.COMM_WORLD
names = world.allgather(socket.gethostname())
assert world.Split_type(MPI.COMM_TYPE_SHARED).size == names.count(names[world.rank]) < world.size

draw = np.random.default_rng(5)
a, b = (draw.integers(-9, 10, shape) + 1j * draw.integers(-9, 10, shape) for shape in ((7, 53, 41), (7, 41, 37)))
layouts = dg.Replicated(), dg.Root(world.size - 1), dg.Sharded(1), dg.BlockCyclic((1, world.size), (4, 3))
for turn, split in enumerate(["auto", "batch", "m", "n", "k"] * 2):
    of_a, of_b, of_d = (layouts[(turn + shift) % len(layouts)] for shift in range(3))
    pieces = dg.redistribute(a, dg.Replicated(), of_a), dg.redistribute(b, dg.Replicated(), of_b)
    d = dg.matmul(*pieces, a_layout=of_a, b_layout=of_b, out_layout=of_d, split=split)
    assert np.array_equal(dg.redistribute(d, of_d, dg.Replicated()), a @ b), (split, of_a, of_b, of_d)
if world.rank == 0:
    print(*names)
