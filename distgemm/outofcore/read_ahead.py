"""Has the kernel read mapped files in long runs, while the product still works on what came before."""

import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor

from distgemm.layout.view import View, merge_axes
from distgemm.outofcore.files.arrays import Array

_STEP_BYTES = 512 << 10  # the kernel cuts a longer request down to the device's own read-ahead
_SHORTEST_RUN = 64 << 10  # a page fault reads about this much anyway
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class ReadAhead:
    """A thread that advises the kernel. It takes no private memory, and nothing waits for it."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "distgemm-read-ahead")
        self._is_closed = False

    def ask_for(self, window: Array) -> None:
        if window.nbytes >= _SHORTEST_RUN:
            self._thread.submit(self._advise, window)

    def _advise(self, window: Array) -> None:
        (view,) = merge_axes([View(window.ctypes.data, window.shape, window.strides)])
        length = view.shape[-1] * window.itemsize
        if view.strides[-1] != window.itemsize or length < _SHORTEST_RUN:
            return
        for start in view.permute(range(len(view.shape) - 1)).offsets():
            for address in range(start - start % mmap.PAGESIZE, start + length, _STEP_BYTES):
                if self._is_closed:
                    return
                _madvise(address, min(_STEP_BYTES, start + length - address), mmap.MADV_WILLNEED)

    def close(self) -> None:
        self._is_closed = True
        self._thread.shutdown(cancel_futures=True)
