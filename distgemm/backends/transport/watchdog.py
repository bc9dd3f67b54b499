"""A deadline for a library call that blocks until other ranks make theirs."""

import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from distgemm.runtime.protocols import Watch

_Value = TypeVar("_Value")


def watched(call: Callable[[], _Value], watch: Watch) -> _Value:
    """Runs `call` on a thread of its own, which is left behind if `watch` raises. MPI stays on the caller's thread."""
    outcome: futures.Future[_Value] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    start = time.monotonic()
    threading.Thread(target=run, name="distgemm transport", daemon=True).start()  # a pool's would be joined at exit
    while not futures.wait([outcome], 0.02).done:
        watch(time.monotonic() - start)
    return outcome.result()
