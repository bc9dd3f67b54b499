"""What a program without distgemm would run: a library GEMM and one collective, on buffers that need no packing."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from distgemm.backends.cpu.engine import CpuEngine
from distgemm.backends.protocols import Frame
from distgemm.diagnostics.benchmark import to_device
from distgemm.ir.operations import Collective, Exchange, Queue, Transfer
from distgemm.layout.indices import Shape
from distgemm.layout.view import View
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType
from distgemm.problem.refs import Ref
from distgemm.quantities import ceil_div
from distgemm.runtime.context import Context
from distgemm.runtime.resources import Resources

Step = Callable[[], None]  # returns when its work is done
_PHASE = "the baseline"


class PlainWork(NamedTuple):
    """One rank's GEMM, a collective of all ranks, or both."""

    type: ElementType | None = None
    extents: Shape = ()
    collective: str | None = None
    nbytes: int = 0  # of the whole array that the collective is about


class Baseline:
    """Makes the steps of plain work in one context. Every method is collective."""

    def __init__(self, context: Context) -> None:
        self._resources, self._device = Resources(context), context.device
        self._team = self._resources.team
        self._library: Any = np if context.device is None else import_module("cupy")
        if context.device is not None:
            self._library.cuda.Device(context.device).use()

    def steps(self, work: PlainWork) -> list[Step]:
        steps = []
        if type_ := work.type:
            steps.append(self._team.check(lambda: self._gemm(type_, work.extents), _PHASE))
        if work.collective and self._team.size > 1:
            make = self._mpi_collective if self._device is None else self._device_collective
            steps.append(make(work.collective, ceil_div(work.nbytes, el.FLOAT32.size * self._team.size)))
        return steps

    def swap(self, peer: int | None, nbytes: int) -> Step:
        """Sends `nbytes` to a peer and receives as many, over the context's transport."""
        count = nbytes // el.FLOAT32.size
        if peer is None:
            return self._bound(None, count)
        return self._bound(Exchange(((peer, _run("send", 0, count)),), ((peer, _run("receive", 0, count)),)), count)

    def _gemm(self, type_: ElementType, extents: Shape) -> Step:
        if type_ not in el.BLAS_TYPES:  # NumPy and CuPy have no fast product for most of the others
            type_ = el.FLOAT32 if self._device is None else el.FLOAT16
        *batch, m, n, k = extents
        # A GPU draws less power on zeros, and would run faster.
        pattern = np.random.default_rng(0).integers(-3, 4, 65521).astype(type_.dtype)
        a, b = (np.resize(pattern, (*batch, *sides)) for sides in ((m, k), (k, n)))
        if self._device is not None:
            a, b = to_device(a, self._device), to_device(b, self._device)
        out = self._library.empty((*batch, m, n), type_.dtype)
        engine = self._resources.engine
        # The CPU's engine calls NumPy, on no more than this rank's share of the cores.
        matmul = engine.matmul if isinstance(engine, CpuEngine) else self._library.matmul

        def step() -> None:
            matmul(a, b, out=out)
            engine.wait_for_stream(0)

        return step

    def _buffers(self, count: int) -> list[Any]:
        return self._team.check(lambda: [self._library.zeros(count, np.float32) for _ in range(2)], _PHASE)

    def _mpi_collective(self, kind: str, piece: int) -> Step:
        comm, size = self._team.comm, self._team.size
        send, receive = self._buffers(piece * size)
        even = piece // size * size
        start: Callable[[], Any] = {
            "all_gather": lambda: comm.Iallgather(send[:piece], receive),
            "reduce_scatter": lambda: comm.Ireduce_scatter_block(send, receive[:piece]),
            "all_reduce": lambda: comm.Iallreduce(send, receive),
            "broadcast": lambda: comm.Ibcast(receive),
            "reduce": lambda: comm.Ireduce(send, receive),
            "send_recv": lambda: comm.Ialltoall(send[:even], receive[:even]),
        }[kind]
        return lambda: self._team.wait([start()], _PHASE, is_data=True, buffers=(send, receive))

    def _device_collective(self, kind: str, piece: int) -> Step:
        """One call of NCCL, or of MPI through the host."""
        rank, size = self._team.rank, self._team.size
        whole, share = piece * size, piece // size
        if kind == "send_recv":
            sends, receives = (
                tuple((peer, _run(buffer, peer * share, share)) for peer in range(size) if peer != rank)
                for buffer in ("send", "receive")
            )
            return self._bound(Exchange(sends, receives), whole)
        send: Ref | None = _run("send", 0, piece if kind == "all_gather" else whole)
        receive: Ref | None = _run("receive", 0, piece if kind == "reduce_scatter" else whole)
        if kind == "broadcast":
            send, receive = (None, receive) if rank else (send, None)
        elif kind == "reduce" and rank:
            receive = None
        return self._bound(Collective(kind, tuple(range(size)), send, receive), whole)

    def _bound(self, transfer: Transfer | None, count: int) -> Step:
        transport, buffers = self._resources.transport, self._buffers(count)
        transport.connect([transfer] if transfer else [])
        if transfer is None:
            return lambda: None
        launch, frame = transport.bind(transfer, Queue.COMPUTE), Frame()
        frame.streams[Queue.COMPUTE] = 0

        def step() -> None:
            for name, buffer in zip(("send", "receive"), buffers):
                frame.addresses[name] = buffer.ctypes.data if self._device is None else buffer.data.ptr
            launch(frame)
            self._resources.engine.wait_for_stream(0)

        return step


def _run(buffer: str, start: int, count: int) -> Ref:
    return Ref(buffer, el.FLOAT32, View(start, (count,), (1,)))
