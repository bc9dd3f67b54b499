"""Thin owners of CUDA resources, which work with raw addresses and stream handles."""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver, runtime

from distgemm.backends.cuda.jit.nvrtc import binary_for
from distgemm.backends.cuda.jit.sources import Source
from distgemm.backends.cuda.pools import release_cached_blocks
from distgemm.backends.host import Array, memory_at
from distgemm.errors import DistGemmError, MemoryLimitError
from distgemm.layout.indices import Shape
from distgemm.quantities import format_bytes

_NOT_READY, _OUT_OF_MEMORY = 600, 2
_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_SWIZZLE_128, _PROMOTION_256 = 3, 3  # CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B
_MOST_DYNAMIC_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Lets this thread allocate, free and unload, which would otherwise spoil a stream capture that is under way."""
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    libcuda().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        yield
    finally:
        libcuda().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


def owned(owner: object, destroy: Callable[[int], None], handle: int) -> Any:
    """Destroys `handle` with its owner, or when the result is called. At exit the driver cleans up itself."""

    def quietly() -> None:
        # The owner may be collected during a capture. After a fatal CUDA error, reported earlier, every call fails.
        with relaxed_capture(), suppress(Exception):
            destroy(handle)

    finalizer = weakref.finalize(owner, quietly)
    finalizer.atexit = False
    return finalizer


class Event:
    """A CUDA event."""

    def __init__(self, flags: int = runtime.eventDisableTiming) -> None:
        self.handle: int = runtime.eventCreateWithFlags(flags)
        owned(self, runtime.eventDestroy, self.handle)

    def record(self, stream: int) -> "Event":
        runtime.eventRecord(self.handle, stream)
        return self

    def delay(self, stream: int) -> None:
        """Makes later work on `stream` follow the latest `record`."""
        runtime.streamWaitEvent(stream, self.handle)

    def is_done(self) -> bool:
        status = runtime.eventQuery(self.handle)
        if status and status != _NOT_READY:
            self.synchronize()  # raises the error
        return not status

    def synchronize(self) -> None:
        runtime.eventSynchronize(self.handle)


class DeviceMemory:
    """Device memory from the driver, not from a pool, so that freeing it really gives it back."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.address: int = _try_malloc(nbytes)
        if not self.address:
            release_cached_blocks()
            self.address = _try_malloc(nbytes)
        if not self.address:
            raise MemoryLimitError(
                f"the GPU has {format_bytes(runtime.memGetInfo()[0])} free, but the plan needs "
                f"{format_bytes(nbytes)} of workspace; free some, or plan again with a lower memory_limit"
            )
        self.free = owned(self, runtime.free, self.address)


def _try_malloc(nbytes: int) -> int:
    try:
        return int(runtime.malloc(max(nbytes, 1)))
    except runtime.CUDARuntimeError as error:
        if error.status != _OUT_OF_MEMORY:
            raise
        return 0


class PinnedMemory:
    """Host memory that the device can address too."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.address: int = runtime.hostAlloc(max(nbytes, 1), runtime.hostAllocPortable | runtime.hostAllocMapped)
        owned(self, runtime.freeHost, self.address)

    def array(self) -> Array:
        """The memory as bytes, valid while this object lives."""
        return np.frombuffer(memory_at(self.address, self.nbytes), np.uint8)


def copy_bytes(dest: int, source: int, nbytes: int, stream: int) -> None:
    runtime.memcpyAsync(dest, source, nbytes, runtime.memcpyDefault, stream)


class Module:
    """A binary, loaded on the current device while this object lives. Loading waits for the device's queued work."""

    def __init__(self, binary: bytes) -> None:
        self.handle: int = driver.moduleLoadData(binary)
        owned(self, driver.moduleUnload, self.handle)


class Kernel:
    """One entry point of a module."""

    def __init__(self, module: Module, name: str, most_shared_bytes: int) -> None:
        self._module = module
        self.handle: int = driver.moduleGetFunction(module.handle, name)
        if most_shared_bytes:
            driver.funcSetAttribute(self.handle, _MOST_DYNAMIC_SHARED_BYTES, most_shared_bytes)


@lru_cache(maxsize=512)
def _module(source: Source, device: int) -> Module:
    return Module(binary_for(source, int(cupy.cuda.Device(device).compute_capability)))


@lru_cache(maxsize=512)
def compiled(source: Source, device: int, entry: str | None = None) -> Kernel:
    """A kernel on the current device, compiled now if need be. `entry` picks among several in one source."""
    text = source._replace(name="distgemm", threads=0, shared_bytes=0)  # all that its entry points have in common
    return Kernel(_module(text, device), entry or source.name, source.shared_bytes)


class KernelCall:
    """A kernel with one parameter, a struct of 64-bit words that the caller updates in place between launches."""

    __slots__ = ("_head", "_kernel", "_parameters", "_pointer", "words")

    def __init__(self, kernel: Kernel, words: Any, blocks: int, source: Source, shared_bytes: int = 0) -> None:
        """`words` is any writable buffer. Without `shared_bytes` a launch gets the source's."""
        self.words, self._kernel = words, kernel
        self._pointer = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(words)))
        self._parameters = ctypes.addressof(self._pointer)
        self._head = kernel.handle, blocks, 1, 1, source.threads, 1, 1, shared_bytes or source.shared_bytes

    def launch(self, stream: int) -> None:
        driver.launchKernel(*self._head, stream, self._parameters, 0)


@lru_cache(maxsize=256)
def tensor_map(address: int, size: int, extents: Shape, strides: Shape, box: Shape) -> bytes:
    """How the tensor memory accelerator copies boxes of an array with three axes, whose elements have 1 or 2 bytes.

    Axes are given fastest first, and that one has no stride. A box's lines have 128 bytes, and are swizzled.
    """
    room = ctypes.create_string_buffer(3 * 64)
    start = -ctypes.addressof(room) % 64
    geometry = (ctypes.c_uint64 * 3)(*extents), (ctypes.c_uint64 * 2)(*(size * stride for stride in strides))
    steps = (ctypes.c_uint32 * 3)(*box), (ctypes.c_uint32 * 3)(1, 1, 1)
    array = size - 1, 3, ctypes.c_void_p(address), *geometry, *steps
    if status := libcuda().cuTensorMapEncodeTiled(
        ctypes.byref(room, start), *array, 0, _SWIZZLE_128, _PROMOTION_256, 0
    ):
        raise DistGemmError(f"CUDA refused a tensor map of extents {extents} and strides {strides} with error {status}")
    return room.raw[start : start + 128]


@cache
def libcuda() -> Any:
    """The driver's library, for what CuPy lacks, and for calls too short to release the interpreter lock for."""
    library = ctypes.PyDLL("libcuda.so.1")
    library.cuMemcpyAsync.argtypes = [ctypes.c_void_p] * 4
    library.cuEventRecord.argtypes = [ctypes.c_void_p] * 2
    return library


def is_in_use(device: int) -> bool:
    """Whether this process has a CUDA context on the device. Selecting a device would create one."""
    handle, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    libcuda().cuDeviceGet(ctypes.byref(handle), device)
    libcuda().cuDevicePrimaryCtxGetState(handle, ctypes.byref(flags), ctypes.byref(active))
    return bool(active.value)
