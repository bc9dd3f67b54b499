"""P?GEMM for a libdistgemm_scalapack.so that 0.1.0 built, which leaves grids, settings and the log to Python."""

import ctypes
import math
import os
from weakref import WeakKeyDictionary

from distgemm.capi import host, pblas
from distgemm.capi.products import Pointers
from distgemm.errors import ArgumentError
from distgemm.runtime.context import Context

_FORWARD_BELOW, _LOG = "DISTGEMM_SCALAPACK_FORWARD_BELOW", "DISTGEMM_SCALAPACK_LOG"
_settings: WeakKeyDictionary[Context, tuple[float, bool]] = WeakKeyDictionary()


def _read_settings() -> tuple[float, bool]:
    text, log = os.environ.get(_FORWARD_BELOW) or "0", os.environ.get(_LOG) or "0"
    try:
        threshold = float(text)
    except ValueError:
        threshold = math.nan
    if not threshold >= 0:
        raise ArgumentError(f"{_FORWARD_BELOW} is {text!r}; give a value of m·n·k, such as 1e6")
    if log not in ("0", "1"):
        raise ArgumentError(f"{_LOG} is {log!r}; use 0 or 1")
    return threshold, log == "1"


def pgemm(
    routine: str, trans: str, product: int, pointers: Pointers, alpha: int, beta: int, device: int, forwards: int
) -> None:
    """Multiplies, or sets the int at address `forwards` to have the caller pass the product to ScaLAPACK."""
    handle, rows, columns, _, _, m, n, k = (ctypes.c_int * 8).from_address(product)
    if handle not in pblas.contexts:
        pblas.open_grid(product, False, device, 0)
        opened, common = pblas.contexts[handle], {_FORWARD_BELOW: os.environ.get(_FORWARD_BELOW) or "0"}
        _settings[opened] = host.run_on_all_ranks(opened, _read_settings, **common)
    context = pblas.contexts[handle]
    threshold, logs = _settings[context]
    is_forwarded = m * n * k < threshold
    if logs and context.rank == 0:
        who = "ScaLAPACK" if is_forwarded else f"the {context.backend} back end"
        host.note(f"{routine} {trans}, {m} x {n} x {k} on a {rows} x {columns} grid, by {who}")
    if is_forwarded:
        ctypes.c_int.from_address(forwards).value = 1
    else:
        pblas.multiply_submatrices(routine, trans, product, pointers, alpha, beta)
