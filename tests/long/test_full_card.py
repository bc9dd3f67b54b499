"""NCCL connects on a card whose free memory lies in an array library's pool."""

import os

import pytest
from support.jobs import python

PROGRAM = """
import sys, cupy, numpy as np, distgemm as dg
from mpi4py import MPI
if "torch" in sys.argv:
    import torch
comm, left = MPI.COMM_WORLD, 48 << 20

def fill_pool():
    torch.cuda.empty_cache() if "torch" in sys.argv else cupy.get_default_memory_pool().free_all_blocks()
    comm.Barrier()
    for rank in range(comm.size):
        # Every rank gets a share, since each can empty only its own pool.
        if rank == comm.rank and (nbytes := (cupy.cuda.runtime.memGetInfo()[0] - left) // (comm.size - rank)) > left:
            torch.empty(nbytes, dtype=torch.uint8, device="cuda") if "torch" in sys.argv else cupy.cuda.alloc(nbytes)
        comm.Barrier()
    assert cupy.cuda.runtime.memGetInfo()[0] < 2 * left
    comm.Barrier()

with dg.Context(backend="cuda", transport="nccl", device=0, timeout=40) as context:
    cupy.cuda.Device(context.device).use()
    whole = np.arange(64.0 * comm.size**2).reshape(8 * comm.size, -1)
    rows, identity = cupy.asarray(np.split(whole, comm.size)[comm.rank]), cupy.asarray(np.eye(len(whole)))
    out = cupy.empty((len(whole), 8))
    layouts = {"a_layout": dg.Sharded(0), "out_layout": dg.Sharded(1), "split": "m", "comm": context}
    dg.matmul(rows, identity, a_layout=dg.Sharded(0), out_layout=dg.Sharded(0), comm=context)  # starts cuBLAS
    fill_pool()
    with dg.plan(rows, identity, out=out, **layouts) as plan:  # starts NCCL
        assert plan.stats.collectives == ["send_recv"]
        fill_pool()
        plan(rows, identity, out=out)  # connects the peers
    assert np.array_equal(out.get(), np.split(whole, comm.size, 1)[comm.rank])
"""


@pytest.mark.gpu
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="would starve the tests beside it")
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_nccl_connects_on_a_card_that_a_pool_has_filled(library):
    pytest.importorskip(library)
    python("-c", PROGRAM, library, ranks=2)
