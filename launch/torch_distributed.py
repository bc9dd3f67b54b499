"""Starts torch.distributed in a program that mpirun or srun has launched, with the same rank numbers as MPI.

torchrun knows nothing of MPI, so distgemm would see each of its processes alone. Copy `start` into your program, call
it in place of `init_process_group`, and launch as any other MPI program. As it stands, this file shows that both agree:

    mpirun -n 8 python launch/torch_distributed.py
    srun --mpi=pmix python launch/torch_distributed.py

On several nodes, MASTER_ADDR can replace rank 0's host name. MASTER_PORT is a free one by default.
"""

import os
import socket

import torch
import torch.distributed as dist
from mpi4py import MPI

import distgemm as dg


def start(comm=MPI.COMM_WORLD):
    """The device that distgemm and PyTorch both use on this rank."""
    with dg.Context(comm) as context:  # later contexts choose the same GPU
        device = torch.device("cpu" if context.device is None else f"cuda:{context.device}")
    if device.type == "cuda":
        torch.cuda.set_device(device)

    hosts = comm.allgather(socket.gethostname())
    is_one_node = len(set(hosts)) == 1
    host = "127.0.0.1" if is_one_node else os.environ.get("MASTER_ADDR") or hosts[0]
    store = None
    if comm.rank == 0:
        # PyTorch's own socket would be open to the network even on one node.
        listener = socket.create_server((host if is_one_node else "", int(os.environ.get("MASTER_PORT") or 0)))
        port = listener.getsockname()[1]
        store = dist.TCPStore(host, port, comm.size, True, wait_for_workers=False, master_listen_fd=listener.detach())
    port = comm.bcast(store and store.port)
    store = store or dist.TCPStore(host, port, comm.size)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", store=store, rank=comm.rank, world_size=comm.size
    )
    return device


if __name__ == "__main__":
    device = start()
    torch.manual_seed(dist.get_rank())
    x, w = (torch.randint(-9, 10, shape, device=device).double() for shape in ((64, 32), (32, 48)))
    ours = dg.matmul(x, w, a_layout=dg.Sharded("k"), b_layout=dg.Sharded("k"))
    theirs = x @ w
    dist.all_reduce(theirs)
    assert torch.equal(ours, theirs)
    if dist.get_rank() == 0:
        print(f"distgemm and torch.distributed agree on {dist.get_world_size()} ranks")
    dist.destroy_process_group()
