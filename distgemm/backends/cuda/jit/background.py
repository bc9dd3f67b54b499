"""Kernels for exact shapes, compiled off the caller's thread once a shape has been used enough.

The thread only runs NVRTC and never calls the driver, so it cannot disturb a stream capture. It ends with its
compilation, and it is no daemon, so Python waits for it at exit. Nothing here needs a GPU.
"""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from distgemm.backends.cuda.jit.nvrtc import binary_for
from distgemm.backends.cuda.jit.sources import Design

REPAID_AFTER_SECONDS = 0.03  # on the GPU, in the generic kernel
# A C or Fortran host exits without waiting for Python's threads, and NVRTC crashes if it is torn down while it runs.
# There the caller's thread compiles, and so only after the generic kernel has run for longer than that takes.
_IS_EMBEDDED = not sys.orig_argv
_REPAID_WHEN_EMBEDDED_SECONDS = 0.5

_THREAD_NAME = "distgemm-compile"
_latest: list[threading.Thread] = []  # after a fork it counts as ended


class Compilation:
    """The compilation of one shape's kernel, which starts when it will repay itself."""

    def __init__(self, design: Callable[[], Design], architecture: int) -> None:
        self._design, self._architecture = design, architecture
        self.seconds = 0.0  # that the generic kernel has run for this shape
        self._is_started = False
        self.result: tuple[Design, bytes] | None = None  # with the binary

    def note_use(self, seconds: float) -> None:
        """Counts a run of the generic kernel. While another shape is being compiled, a later run starts this one."""
        self.seconds += seconds
        if self._is_started or self.seconds < REPAID_AFTER_SECONDS:
            return
        if _IS_EMBEDDED:
            if self.seconds >= _REPAID_WHEN_EMBEDDED_SECONDS:
                self._is_started = True
                self._compile()
        elif not any(thread.is_alive() for thread in _latest):
            self._is_started = True
            thread = threading.Thread(target=self._compile, name=_THREAD_NAME, daemon=False)
            with suppress(RuntimeError):  # Python is exiting, or the process has too many threads
                thread.start()
                _latest[:] = [thread]

    def _compile(self) -> None:
        design = self._design()
        self.result = design, binary_for(design.source, self._architecture)


def yield_to_callers() -> None:
    """Lets go of the interpreter lock, on the compiling thread only. A long design calls this between its steps."""
    if threading.current_thread().name == _THREAD_NAME:
        time.sleep(0)


def wait() -> None:
    """Returns when no compilation is under way."""
    for thread in _latest:
        thread.join()
