"""`blasGEMMQuda` and its set-up."""

import ctypes
import os
import threading
from collections.abc import Mapping
from functools import cache
from typing import TypeVar

from distgemm.capi import host, structs
from distgemm.capi.products import Pointers
from distgemm.errors import ArgumentError
from distgemm.problem.elements import element_type
from distgemm.quda import QudaBLASParam, blas_gemm
from distgemm.runtime.adapters.pointers import pointer_to
from distgemm.runtime.context import Context

_Value = TypeVar("_Value")
_SIZES = {112: 112, 120: 120}
_UNSET_SIZES = (0, 2**64 - 2**31)
_UNIT_VARIABLE = "DISTGEMM_QUDA_STRIDE_UNIT"
_ON_CPU = {"backend": "cpu", "transport": "mpi"}  # whatever DISTGEMM_BACKEND and DISTGEMM_TRANSPORT say


def _from_environment(variable: str, choices: Mapping[int, _Value]) -> _Value | None:
    text, spellings = os.environ.get(variable), {str(each): each for each in choices.values()}
    if text and text.lower() not in spellings:
        raise ArgumentError(f"{variable} is {text!r}; use {' or '.join(spellings)}")
    return spellings[text.lower()] if text else None


class _Setup:
    """The settings of `distgemm_quda_setup`, and the contexts that calls have opened."""

    def __init__(self) -> None:
        self.struct_size: int | None = None
        self.stride_unit: str | None = None
        self.shared: list[Context] = []  # on the set-up's communicator: the default one, then one on the CPU
        self._local: dict[int | None, Context] = {}  # by the GPU asked for: -1 for any, and None for the CPU
        self._lock = threading.Lock()

    def local_context(self, device: int | None) -> Context:
        with self._lock:
            if device not in self._local:
                opened = host.open_context(None, -1, **_ON_CPU) if device is None else host.open_context(None, device)
                self._local[device] = opened
                self._local.setdefault(opened.device, opened)
            return self._local[device]

    def shared_context(self, is_native: bool) -> Context:
        if not is_native and self.shared[-1].backend != "cpu":
            self.shared.append(_open_shared(self.shared[0]._dispatcher.team.comm, -1, **_ON_CPU))
        return self.shared[0 if is_native else -1]

    def read(self, address: int) -> tuple[QudaBLASParam, str | None]:
        """The caller's struct, and what its strides count if that has been stated."""
        size: int | None = ctypes.c_size_t.from_address(structs.not_null(address, "param")).value
        if size in _UNSET_SIZES:
            size = self.struct_size or _from_environment("DISTGEMM_QUDA_STRUCT_SIZE", _SIZES)
        if size is None:
            raise ArgumentError(
                "param.struct_size is unset, and QUDA's struct has two versions; give sizeof(QudaBLASParam), 112 or "
                "120, in that field, to distgemm_quda_setup(), or in DISTGEMM_QUDA_STRUCT_SIZE"
            )
        param = QudaBLASParam.from_bytes(ctypes.string_at(address, _checked_size(size, "param.struct_size")))
        return param, self.stride_unit or _from_environment(_UNIT_VARIABLE, structs.STRIDE_UNITS)


_setup = _Setup()


def _checked_size(size: int, name: str) -> int:
    if size not in _SIZES:
        raise ArgumentError(f"{name} is {size}, but QUDA's struct has 112 or 120 bytes")
    return size


def _open_shared(comm: object, current_device: int, **keywords: str) -> Context:
    # QUDA's own calls are local, so ranks that pass different arrays are a likely slip.
    return host.open_context(comm, current_device, check_replicas="always", **keywords)


def quda_setup(handle: int, struct_size: int, stride_unit: int, current_device: int) -> None:
    def read() -> tuple[int | None, str | None]:
        unit = structs.choice(stride_unit, structs.STRIDE_UNITS, "stride_unit") if stride_unit else None
        return _checked_size(struct_size, "struct_size") if struct_size else None, unit

    comm = host.communicator(handle)
    shared = [_open_shared(comm, current_device)] if comm else []
    try:
        _setup.struct_size, _setup.stride_unit = host.run_on_all_ranks(shared[0], read) if shared else read()
        _setup.shared, shared = shared, _setup.shared
    finally:
        for context in shared:  # the earlier ones, or after an error the new one
            context.close()


def quda_gemm(pointers: Pointers, use_native: int, address: int, current_device: int) -> None:
    addresses, devices = pointers[::2], pointers[1::2]
    if _setup.shared:
        asked = _setup.stride_unit or os.environ.get(_UNIT_VARIABLE, "").lower() or "matrices"
        common = {"use_native": bool(use_native), "stride_unit": asked}
        param, unit = host.run_on_all_ranks(_setup.shared[0], lambda: _setup.read(address), **common)
        context = _setup.shared_context(bool(use_native))
    else:
        param, unit = _setup.read(address)
        device = next((each for each in devices if each >= 0), current_device)
        context = _setup.local_context(device if use_native else None)
    if unit is None and param.batch_count > 1 and max(param.a_stride, param.b_stride, param.c_stride) > 1:
        _warn_of_strides()
    a, b, c = (pointer_to(*each, element_type(param.data_type).name) for each in zip(addresses, devices))
    blas_gemm(a, b, c, param, stride_unit=unit or "matrices", stream=host.stream_for(context, 0), comm=context)


@cache
def _warn_of_strides() -> None:
    host.note(
        "blasGEMMQuda reads strides as whole matrices, like QUDA's cuBLAS back end, which also divides batch_count "
        "by the largest. Confirm with DISTGEMM_QUDA_STRIDE_UNIT=matrices, or set it to elements if they count elements"
    )
