"""Runs `check --json` with faults on the last rank, each named by an argument and planted in the CPU back end."""

import sys
import time

import numpy as np
from mpi4py import MPI

from distgemm.backends.cpu.engine import CpuEngine
from distgemm.cli import main
from distgemm.comm.mpi import MpiTransport

matmul, reduce, exchange = CpuEngine.matmul, MpiTransport._reduce, MpiTransport._exchange


def faulty_matmul(self, a, b, out):
    matmul(self, a, b, out)
    if "kernel" in sys.argv and out.dtype == np.complex64:
        out[..., -1, -1] += 1
    if "slow" in sys.argv and a.ctypes.data == b.ctypes.data:  # as when ranks are timed, which keeps the rest short
        time.sleep(0.05)


def faulty_reduce(self, group, send, receive):
    reduce(self, group, send, receive)
    if "collective" in sys.argv and receive is not None:
        receive[len(receive) // 3] = np.nan


def faulty_exchange(self, sends, receives, phase):
    sends = list(sends)
    if "link" in sys.argv and [peer for peer, _ in sends] == [2]:
        time.sleep(0.1)
    exchange(self, sends, receives, phase)


if MPI.COMM_WORLD.rank == MPI.COMM_WORLD.size - 1:
    CpuEngine.matmul, MpiTransport._reduce = faulty_matmul, faulty_reduce
    MpiTransport._exchange = faulty_exchange
sys.exit(main(["check", "--json", "--backend=cpu", "--transport=mpi", *["--save=machine.json"] * ("save" in sys.argv)]))
