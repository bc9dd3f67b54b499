"""Transfers between device buffers over MPI, through pinned host memory."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from distgemm.backends.protocols import Frame, Launch, Transport, WaitCheck
from distgemm.ir.operations import Exchange, Queue, Transfer, accesses, aligned
from distgemm.layout.view import View
from distgemm.problem.refs import Ref


class Device(Protocol):
    def pinned(self, nbytes: int) -> int: ...

    def copy_bytes(self, dest: int, source: int, nbytes: int, stream: int) -> None: ...

    def wait_for_stream(self, stream: int) -> None: ...


class StagedTransport:
    name = "mpi"
    watch: WaitCheck | None = None

    def __init__(self, host: Transport, device: Device) -> None:
        self._host, self._device = host, device

    def connect(self, transfers: Sequence[Transfer]) -> None:
        self._host.connect(transfers)

    def keep_for_graphs(self, transfers: Sequence[Transfer]) -> None:
        pass

    def close(self) -> None:
        self._host.close()

    def bind(self, transfer: Transfer, queue: Queue) -> Launch:
        reads, writes = accesses(transfer)
        mirrors: dict[Ref, Ref] = {}
        nbytes = 0
        for ref in dict.fromkeys(reads + writes):
            mirrors[ref] = Ref("mirror", ref.type, View(nbytes // ref.type.size, ref.view.shape, (1,)))
            nbytes += aligned(ref.nbytes)
        on_host: Transfer
        if isinstance(transfer, Exchange):
            sends, receives = (
                tuple((peer, mirrors[ref]) for peer, ref in side) for side in (transfer.sends, transfer.receives)
            )
            on_host = Exchange(sends, receives)
        else:
            send, receive = (ref and mirrors[ref] for ref in (transfer.send, transfer.receive))
            on_host = replace(transfer, send=send, receive=receive)
        run, device = self._host.bind(on_host, queue), self._device

        def launch(frame: Frame) -> None:
            addresses, stream = frame.addresses, frame.streams[queue]
            mirror = addresses["mirror"] = device.pinned(nbytes)
            for ref in reads:
                device.copy_bytes(
                    mirror + mirrors[ref].byte_offset, addresses[ref.buffer] + ref.byte_offset, ref.nbytes, stream
                )
            device.wait_for_stream(stream)
            run(frame)
            for ref in writes:
                device.copy_bytes(
                    addresses[ref.buffer] + ref.byte_offset, mirror + mirrors[ref].byte_offset, ref.nbytes, stream
                )
            device.wait_for_stream(stream)

        return launch
