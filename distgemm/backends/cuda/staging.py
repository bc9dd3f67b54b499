"""Copies between callers' host arrays and the device, through small pinned buffers that many threads fill."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures import wait as wait_for_all
from itertools import takewhile
from math import prod
from typing import Any

import numpy as np
from cupy.cuda import runtime

from distgemm.backends.cuda.driver import Event, PinnedMemory, libcuda
from distgemm.backends.host import array_maker, copier
from distgemm.backends.protocols import Frame, Launch
from distgemm.errors import DistGemmError
from distgemm.ir.operations import Copy, Queue
from distgemm.layout.indices import Region, Shape
from distgemm.layout.view import View, blocks
from distgemm.problem.refs import Ref
from distgemm.quantities import ceil_div

# A chunk costs up to 160 us of waiting for the interpreter lock, so small ones cannot fill the link.
CHUNK_BYTES = 8 << 20
_SMALLEST_CHUNK_BYTES = 2 << 20
MOST_THREADS = 16
Chunk = tuple[Shape, Shape]  # starts and shape, with axes in the device's order


class _Slot:
    """A pinned buffer, and the end of the last DMA that used it."""

    def __init__(self) -> None:
        self.memory = PinnedMemory(CHUNK_BYTES)
        self.bytes = self.memory.array()
        self.event = Event(runtime.eventDisableTiming | runtime.eventBlockingSync)

    def transfer(self, dest: int, source: int, nbytes: int, stream: int) -> None:
        status = libcuda().cuMemcpyAsync(dest, source, nbytes, stream)
        if status := status or libcuda().cuEventRecord(self.event.handle, stream):
            raise DistGemmError(f"a copy between host and GPU failed with CUDA error {status}")


class _CopyThreads:
    """The threads for one direction. Each has slots of its own, and they share a list of chunks."""

    def __init__(self, device: int, threads: int, slots_each: int) -> None:
        self.threads, self._slots_each = threads, slots_each
        self.pool = ThreadPoolExecutor(threads, "distgemm-copy", runtime.setDevice, (device,))
        self.slots: list[list[_Slot]] = []
        self.working: list[Future[None]] = []  # on the latest copy

    def allocate_slots(self, workers: int) -> None:
        while len(self.slots) < workers:
            self.slots.append([_Slot() for _ in range(self._slots_each)])


class _ChunkedCopy:
    """One copy, cut into chunks that are each a run on the device."""

    def __init__(self, host: Ref, gather_indices: Region | None, device: Ref, threads: int) -> None:
        order = device.view.order
        self.host, self.device = host.seen_as(host.view.permute(order)), device.seen_as(device.view.permute(order))
        self.gather_indices = gather_indices and tuple(gather_indices[axis] for axis in order)
        self.chunk_bytes = min(CHUNK_BYTES, max(_SMALLEST_CHUNK_BYTES, device.nbytes // 8))
        self.workers = min(threads, ceil_div(device.nbytes, self.chunk_bytes))
        self.make_array = array_maker(self.host.view, host.type)

    def chunks(self) -> Iterator[Chunk]:
        """The chunks in order, in an iterator that several threads may draw from at once."""
        return iter(list(blocks(self.device.view.shape, self.chunk_bytes // self.device.type.size)))

    def run_on_device(self, address: int, chunk: Chunk) -> tuple[int, int]:
        size = self.device.type.size
        return address + self.device.view.window(*chunk).offset * size, prod(chunk[1]) * size

    def host_copier(self, address: int, to_host: bool) -> Callable[[Chunk, _Slot], None]:
        array = self.make_array(address)

        def strided(chunk: Chunk, slot: _Slot) -> None:
            part = array[tuple(slice(i, i + n) for i, n in zip(*chunk))]
            staged = np.ndarray(chunk[1], array.dtype, slot.bytes)
            np.copyto(*((part, staged) if to_host else (staged, part)))

        def gathered(chunk: Chunk, slot: _Slot) -> None:
            gather_indices = tuple(indices.take(i, i + n) for indices, i, n in zip(self.gather_indices or (), *chunk))
            staged = self.device.seen_as(View.dense(chunk[1]))
            if to_host:
                copier(staged, None, self.host, gather_indices)(slot.memory.address, address)
            else:
                copier(self.host, gather_indices, staged, None)(address, slot.memory.address)

        return gathered if self.gather_indices else strided


class HostLink:
    """Binds and runs copies between host and device.

    An upload returns when its last chunk is queued. A download on its own queue runs in the background.
    """

    def __init__(self, device: int, threads: int, finish: Callable[[Event | Future[Any]], None]) -> None:
        threads = min(threads, MOST_THREADS)
        self._finish = finish
        self._uploaders, self._downloaders = _CopyThreads(device, threads, 2), _CopyThreads(device, threads, 1)
        self.download_queue = ThreadPoolExecutor(1, "distgemm-download", runtime.setDevice, (device,))
        self._downloads: list[Future[Any]] = []
        self._stopping = threading.Event()

    def bind(self, copy: Copy, queue: Queue) -> Launch:
        source, dest = copy.source, copy.dest
        if source.on_host and dest.on_host:
            move = copier(source, copy.source_indices, dest, copy.dest_indices)
            return lambda frame: move(frame.addresses[source.buffer], frame.addresses[dest.buffer])
        if source.on_host:
            copiers, work = self._uploaders, self._upload
            chunked = _ChunkedCopy(source, copy.source_indices, dest, copiers.threads)
        else:
            copiers, work = self._downloaders, self._download
            chunked = _ChunkedCopy(dest, copy.dest_indices, source, copiers.threads)
        copiers.allocate_slots(chunked.workers)

        def finish(work: Event | Future[Any]) -> None:
            # Only the caller's thread may watch the transport, since that calls MPI and NCCL.
            if queue is not Queue.DOWNLOAD:
                self._finish(work)
            elif isinstance(work, Event):
                work.synchronize()
            else:
                work.result()

        def run(host: int, device: int, stream: int) -> None:
            chunks = takewhile(lambda _: not self._stopping.is_set(), chunked.chunks())
            job = chunked, chunks, chunked.host_copier(host, dest.on_host), device, stream
            if chunked.workers == 1:
                return work(*job, copiers.slots[0], finish)
            copiers.working = []
            for slots in copiers.slots[: chunked.workers]:
                copiers.working.append(copiers.pool.submit(work, *job, slots, Event.synchronize))
            for future in copiers.working:
                finish(future)

        def launch(frame: Frame) -> None:
            places = (
                frame.addresses[chunked.host.buffer],
                frame.addresses[chunked.device.buffer],
                frame.streams[queue],
            )
            if queue is Queue.DOWNLOAD:
                self._downloads.append(self.download_queue.submit(run, *places))
            else:
                run(*places)

        return launch

    def downloads_so_far(self) -> list[Future[Any]]:
        """The background downloads since this was last asked."""
        downloads, self._downloads = self._downloads, []
        return downloads

    @staticmethod
    def _upload(
        chunked: _ChunkedCopy,
        chunks: Iterator[Chunk],
        on_host: Callable[[Chunk, _Slot], None],
        device: int,
        stream: int,
        slots: list[_Slot],
        wait: Callable[[Event], None],
    ) -> None:
        for chunk in chunks:
            slots.reverse()
            slot = slots[0]
            if not slot.event.is_done():
                wait(slot.event)
            on_host(chunk, slot)
            address, nbytes = chunked.run_on_device(device, chunk)
            slot.transfer(address, slot.memory.address, nbytes, stream)

    @staticmethod
    def _download(
        chunked: _ChunkedCopy,
        chunks: Iterator[Chunk],
        on_host: Callable[[Chunk, _Slot], None],
        device: int,
        stream: int,
        slots: list[_Slot],
        wait: Callable[[Event], None],
    ) -> None:
        for chunk in chunks:
            slots[0].transfer(slots[0].memory.address, *chunked.run_on_device(device, chunk), stream)
            wait(slots[0].event)
            on_host(chunk, slots[0])

    def quiesce(self) -> None:
        """Returns when no thread can touch a caller's array any more, whatever has failed."""
        self._stopping.set()
        self.download_queue.submit(int).result()
        wait_for_all([*self.downloads_so_far(), *self._uploaders.working, *self._downloaders.working])
        self._stopping.clear()

    def close(self) -> None:
        self.download_queue.shutdown()
        for copiers in (self._uploaders, self._downloaders):
            copiers.pool.shutdown()
            copiers.slots.clear()
