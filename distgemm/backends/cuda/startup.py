"""The creation of the CUDA context beside the import of CuPy. Each takes tenths of a second."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def creating_context(device: int) -> Iterator[None]:
    """Creates the device's primary context on another thread while the block runs, unless it exists.

    The driver has been started by then. A failure is left for the engine to meet and report.
    """

    def create() -> None:
        library, handle, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
        if not library.cuDeviceGet(ctypes.byref(handle), device):
            library.cuDevicePrimaryCtxRetain(ctypes.byref(context), handle)

    thread = threading.Thread(target=create, name="distgemm-start")
    thread.start()
    try:
        yield
    finally:
        thread.join()
