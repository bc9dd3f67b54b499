"""The CPU engine. Every operation is over when its launch returns, so queues need no signals."""

import ctypes
import platform
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from distgemm.backends.cpu.kernels import CpuKernels
from distgemm.backends.host import Array, gather_on_host
from distgemm.backends.protocols import Frame, KernelConfig, Kernels, Launch, Memory, WaitCheck
from distgemm.cluster.capabilities import TensorCoreCapabilities
from distgemm.cluster.machine import CPU_CORES
from distgemm.errors import ArgumentError, MemoryLimitError, UnsupportedError
from distgemm.ir.operations import BUFFER_ALIGNMENT, Queue
from distgemm.problem.refs import Ref
from distgemm.quantities import round_up

_TEMPORARIES = 2 << 20


class CpuEngine:
    name = "cpu"
    identity = "host"
    device: int | None = None
    workspace_bytes = 0
    default_kernel_workspace = _TEMPORARIES

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._libraries = ThreadpoolController().select(user_api="blas").lib_controllers
        self.description = f"{platform.machine()} CPU, {threads} thread{'s' * (threads > 1)}"
        self.machine = CPU_CORES.scaled(f"{threads} CPU core(s) a rank (nominal)", threads)
        self.capabilities = TensorCoreCapabilities()
        self.watch: WaitCheck | None = None
        self.release()

    def kernels(self, config: KernelConfig) -> Kernels:
        return CpuKernels(config, self.matmul)

    def matmul(self, a: Array, b: Array, out: Array) -> None:
        """Keeps to this rank's share of the cores, and leaves the caller's setting as it was."""
        greedy = [(each, count) for each in self._libraries if (count := each.get_num_threads()) > self._threads]
        for library, _ in greedy:
            library.set_num_threads(self._threads)
        try:
            np.matmul(a, b, out=out)
        finally:
            for library, count in greedy:
                library.set_num_threads(count)

    def free_bytes(self) -> int:
        return int(0.8 * available_host_bytes())

    def reserve(self, nbytes: int) -> int:
        if nbytes > self.workspace_bytes:
            self.release()
            try:
                self._workspace = np.empty(nbytes + BUFFER_ALIGNMENT, np.uint8)
            except MemoryError:
                raise MemoryLimitError(
                    f"the host has no {nbytes} bytes for workspace; set a lower memory_limit"
                ) from None
            self._address = round_up(self._workspace.ctypes.data, BUFFER_ALIGNMENT)
            self.workspace_bytes = nbytes
        return self._address

    def borrow(self, nbytes: int) -> int:
        return 0

    def release(self) -> None:
        self._workspace, self._address, self.workspace_bytes = np.empty(0, np.uint8), 0, 0

    def stream_handle(self, stream: Any) -> int:
        raise ArgumentError("stream was given, but the cpu back end has no streams; pass None")

    def wait_for_stream(self, stream: int) -> None:
        pass

    def enter(self) -> None:
        pass

    def leave(self, previous: Any) -> None:
        pass

    def begin(self, frame: Frame, streams: Sequence[int], has_host_operands: bool) -> None:
        pass

    def end(self, frame: Frame, blocking: bool, operands: Any, nbytes: int) -> None:
        pass

    def put_captured_first(self, streams: list[int]) -> bool:
        return False

    def workspace_for_graph(self, nbytes: int) -> Memory:
        raise UnsupportedError("the cpu back end has no CUDA graphs")

    def begin_captured(self, frame: Frame, stream: int) -> None:
        raise UnsupportedError("the cpu back end has no CUDA graphs")

    def abandon(self) -> None:
        pass

    def signal(self, number: int, queue: Queue) -> Launch | None:
        return None

    def wait(self, number: int, queue: Queue) -> Launch | None:
        return None

    def annotate(self, phase: str, launch: Launch) -> Launch:
        return launch

    def gather(self, ref: Ref, offsets: Array, frame: Frame) -> Array:
        return gather_on_host(ref, offsets, frame.addresses[ref.buffer])

    def download(self, array: Array, address: int, frame: Frame) -> None:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def upload(self, address: int, array: Array, frame: Frame) -> None:
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def synchronize(self) -> None:
        pass

    def close(self) -> None:
        self.release()


def available_host_bytes(root: Path = Path("/")) -> int:
    """What the kernel can give without swapping, within this process's limits: beyond them it is killed."""
    rooms = [_figures(root / "proc/meminfo")["MemAvailable:"] * 1024]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            # A container sees its own group at the top, under the host's name for it.
            for each in (Path(own), *Path(own).parents):
                with suppress(OSError, ValueError, KeyError):
                    rooms.append(_room_in(root / "sys/fs/cgroup" / controllers / each.relative_to("/"), controllers))
    return max(min(rooms), 0)


def _room_in(group: Path, controllers: str) -> int:
    """Only version 1 of control groups names its controllers. Cached files can be dropped, and do not count."""
    figures = _figures(group / "memory.stat")
    if controllers:
        return figures["hierarchical_memory_limit"] - figures["total_rss"] - figures.get("total_shmem", 0)
    return int((group / "memory.max").read_text()) - figures["anon"] - figures.get("shmem", 0)


def _figures(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
