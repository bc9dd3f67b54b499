"""The CUDA engine: the device, its workspace, and the order of work on streams."""

import ctypes
import os
import time
from collections.abc import Sequence
from concurrent import futures
from contextlib import suppress
from typing import Any

import cupy
from cupy.cuda import driver, nvtx, runtime

from distgemm.backends.cuda.binder import CudaKernels
from distgemm.backends.cuda.card import current_card
from distgemm.backends.cuda.cublaslt import descriptors as cublaslt
from distgemm.backends.cuda.driver import DeviceMemory, Event, PinnedMemory, copy_bytes, is_in_use, relaxed_capture
from distgemm.backends.cuda.kernels.elementwise import Gather
from distgemm.backends.cuda.pending import PendingCalls
from distgemm.backends.cuda.staging import HostLink
from distgemm.backends.host import Array, gather_on_host
from distgemm.backends.kernel_list import default_workspace
from distgemm.backends.protocols import Frame, KernelConfig, Kernels, Launch, WaitCheck
from distgemm.cluster.machine import machine_of
from distgemm.errors import ArgumentError, MemoryLimitError
from distgemm.ir.operations import Queue
from distgemm.problem.refs import Ref

_RESERVE_BYTES = 768 << 20  # for kernels that load later, and the caller
_BUSY_POLLING_SECONDS = 0.005
_COMPUTE = Queue.COMPUTE
# This handle means another stream on each thread, and other threads do part of a call's work.
_PER_THREAD_STREAM = 2
_LEGACY_STREAM = 1  # like handle 0, it cannot be captured


class CudaEngine:
    name = "cuda"
    transport_bytes = 0  # what the transport may allocate on the device for itself

    def __init__(self, device: int, threads: int) -> None:
        self.device: int | None = device
        self.watch: WaitCheck | None = None
        # Nsight announces itself in this variable. Without it, ranges would cost a microsecond for nothing.
        self._is_profiled = "NVTX_INJECTION64_PATH" in os.environ
        previous = self.enter()
        try:
            card = self._card = current_card()
            self._handle = cublaslt.Handle(card.version)
            # Transfers go first when a product and a collective both wait for SMs.
            self._side_streams = {
                queue: cupy.cuda.Stream(non_blocking=True, priority=-1) for queue in Queue if queue is not Queue.COMPUTE
            }
            self._marker = Event()
        finally:
            self.leave(previous)
        self.identity, self.machine, self.capabilities = card.uuid, machine_of(card.spec), card.capabilities
        self.cublas_bugs = self._handle.bugs
        self.description = f"GPU {device}: {card.name}, compute capability {card.version[0]}.{card.version[1]}"
        self.default_kernel_workspace = default_workspace(self.machine)
        self._link = HostLink(device, threads, self._finish)
        self._workspace: DeviceMemory | None = None
        self.workspace_bytes = 0
        self._borrowed: DeviceMemory | None = None
        self._pinned: PinnedMemory | None = None
        self._gather: Gather | None = None
        self._pending = PendingCalls()
        self._stand_in: Any = None  # for the per-thread stream

    def kernels(self, config: KernelConfig) -> Kernels:
        return CudaKernels(self, self._card, self._handle, self._link, config)

    def free_bytes(self) -> int:
        free = int(runtime.memGetInfo()[0] + cupy.get_default_memory_pool().free_bytes())
        free = max(free - self.transport_bytes, free // 8)
        return max(free - _RESERVE_BYTES - free // 20, free // 2)

    def reserve(self, nbytes: int) -> int:
        if nbytes > self.workspace_bytes:
            self.release()
            self._workspace, self.workspace_bytes = DeviceMemory(nbytes), nbytes
        return self._workspace.address if self._workspace else 0

    def release(self) -> None:
        if self._workspace:
            self.synchronize()
            self._workspace.free()
        self._workspace, self.workspace_bytes = None, 0

    def borrow(self, nbytes: int) -> int:
        if self._borrowed is None or self._borrowed.nbytes < nbytes:
            for stream in self._side_streams.values() if self._borrowed else ():
                self.wait_for_stream(stream.ptr)  # freeing would wait where no timeout ends it
            self._borrowed = None
            with suppress(MemoryLimitError):
                self._borrowed = DeviceMemory(nbytes)
        return self._borrowed.address if self._borrowed else 0

    def enter(self) -> int | None:
        previous: int = runtime.getDevice()
        if previous == self.device and driver.ctxGetCurrent():  # a new thread has none
            return None
        runtime.setDevice(self.device)
        return previous

    def leave(self, previous: int | None) -> None:
        # Going back to a GPU that was never used would give every rank of a node a context on GPU 0.
        if previous is not None and is_in_use(previous):
            runtime.setDevice(previous)

    def stream_handle(self, stream: Any) -> int:
        return _handle_of(stream)

    def begin(self, frame: Frame, streams: Sequence[int], has_host_operands: bool) -> None:
        if (stream := streams[0]) == _PER_THREAD_STREAM:
            self._stand_in = self._stand_in or cupy.cuda.Stream(non_blocking=True)
            stream, streams = self._stand_in.ptr, (self._stand_in.ptr, *streams)
        if not frame.streams:
            frame.streams.update((queue, side.ptr) for queue, side in self._side_streams.items())
        frame.streams[_COMPUTE] = stream
        if stream or self._pending.stream:
            self._pending.continue_on(stream)
        if len(streams) > 1:
            for other in streams[1:]:
                self._marker.record(other).delay(stream)
        if has_host_operands:
            self.wait_for_stream(stream)  # the caller may have queued a copy to or from them

    def end(self, frame: Frame, blocking: bool, operands: Any, nbytes: int) -> None:
        stream = frame.streams[_COMPUTE]
        if blocking:
            self.wait_for_stream(stream)
            self._pending.clear()
            self._borrowed = None
            return
        self._pending.add(operands, nbytes)
        if self._stand_in and stream == self._stand_in.ptr:
            self._marker.record(stream).delay(_PER_THREAD_STREAM)

    def put_captured_first(self, streams: list[int]) -> bool:
        for place, stream in enumerate(streams):
            if stream > _LEGACY_STREAM and runtime.streamIsCapturing(stream):
                streams.insert(0, streams.pop(place))
                return True
        return False

    def workspace_for_graph(self, nbytes: int) -> DeviceMemory:
        with relaxed_capture():
            return DeviceMemory(nbytes)

    def begin_captured(self, frame: Frame, stream: int) -> None:
        frame.streams[_COMPUTE] = stream  # an earlier run has set the others

    def abandon(self) -> None:
        self._link.quiesce()
        with suppress(runtime.CUDARuntimeError):  # the error that ended the run is the one to report
            runtime.deviceSynchronize()
        self._borrowed = None

    def signal(self, number: int, queue: Queue) -> Launch:
        if queue is Queue.DOWNLOAD:
            return lambda frame: frame.signals.__setitem__(number, self._link.downloads_so_far())
        event = Event()
        return lambda frame: frame.signals.__setitem__(number, event.record(frame.streams[queue]))

    def wait(self, number: int, queue: Queue) -> Launch:
        def launch(frame: Frame) -> None:
            signal = frame.signals[number]
            if isinstance(signal, list):
                for download in signal:
                    self._finish(download)
            elif queue is Queue.DOWNLOAD:
                # Behind the downloads that the background thread has yet to queue.
                self._link.download_queue.submit(signal.delay, frame.streams[queue])
            else:
                signal.delay(frame.streams[queue])

        return launch

    def annotate(self, phase: str, launch: Launch) -> Launch:
        if not self._is_profiled:
            return launch
        name = f"distgemm {phase}"

        def in_range(frame: Frame) -> None:
            nvtx.RangePush(name)
            try:
                launch(frame)
            finally:
                nvtx.RangePop()

        return in_range

    def _finish(self, work: Event | futures.Future[Any]) -> None:
        """Waits on the host, and lets the transport end the wait if a transfer has failed or is overdue."""
        watch, start = self.watch, time.monotonic()
        if isinstance(work, futures.Future):
            while watch and not futures.wait([work], 0.05).done:
                watch(time.monotonic() - start)
            work.result()
        elif watch is None:
            work.synchronize()
        else:
            while not work.is_done():
                if (waited := time.monotonic() - start) < _BUSY_POLLING_SECONDS:
                    os.sched_yield()
                else:
                    watch(waited)
                    time.sleep(min(waited / 200, 0.005))

    def wait_for_stream(self, stream: int) -> None:
        if self.watch is None:
            runtime.streamSynchronize(stream)
        else:
            self._finish(self._marker.record(stream))

    def pinned(self, nbytes: int) -> int:
        """The address of a pinned buffer that is the caller's until this is asked again."""
        if self._pinned is None or nbytes > self._pinned.nbytes:
            self._pinned = None
            self._pinned = PinnedMemory(max(nbytes, 1 << 20))
        return self._pinned.address

    copy_bytes = staticmethod(copy_bytes)

    def gather(self, ref: Ref, offsets: Array, frame: Frame) -> Array:
        address = frame.addresses[ref.buffer]
        if ref.on_host:
            return gather_on_host(ref, offsets, address)
        self._gather = self._gather or Gather(self._card)
        values = self._gather.launch(ref.type, address + ref.byte_offset, offsets, frame.streams[_COMPUTE])
        self.wait_for_stream(frame.streams[_COMPUTE])
        return values.copy()

    def download(self, array: Array, address: int, frame: Frame) -> None:
        # A copy to pageable memory would block where the transport cannot end the wait.
        stream, staging = frame.streams[_COMPUTE], self.pinned(array.nbytes)
        copy_bytes(staging, address, array.nbytes, stream)
        self.wait_for_stream(stream)
        ctypes.memmove(array.ctypes.data, staging, array.nbytes)

    def upload(self, address: int, array: Array, frame: Frame) -> None:
        stream, staging = frame.streams[_COMPUTE], self.pinned(array.nbytes)
        ctypes.memmove(staging, array.ctypes.data, array.nbytes)
        copy_bytes(address, staging, array.nbytes, stream)
        self.wait_for_stream(stream)

    def synchronize(self) -> None:
        try:
            if end := self._pending.end():
                self._finish(end)
        finally:
            self._pending.clear()

    def close(self) -> None:
        self._pending.clear()
        self._link.close()
        self.release()
        self._handle.close()
        self._pinned = self._stand_in = self._gather = self._borrowed = None
        self._side_streams.clear()


def _handle_of(stream: Any) -> int:
    handle: int | None = getattr(stream, "ptr", None)
    if handle is not None or (handle := getattr(stream, "cuda_stream", None)) is not None:
        return handle
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if type(stream) is int and stream >= 0:
        return stream
    raise ArgumentError(f"stream is {stream!r}; pass a CuPy, PyTorch or cuda.core stream, or a cudaStream_t as an int")
