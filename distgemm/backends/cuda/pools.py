"""The device memory that array libraries keep for reuse, and that nobody else can allocate meanwhile."""

import sys

import cupy
from cupy.cuda import runtime


def release_cached_blocks() -> None:
    """Gives the unused blocks of CuPy's and PyTorch's pools back to the driver. It waits for the device."""
    cupy.get_default_memory_pool().free_all_blocks()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def make_room(nbytes: int) -> int:
    """The bytes that the driver has free, after the pools have been emptied if it had fewer than `nbytes`."""
    if runtime.memGetInfo()[0] < nbytes:
        release_cached_blocks()
    return int(runtime.memGetInfo()[0])
