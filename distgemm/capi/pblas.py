"""P?GEMM, on arguments that ScaLAPACK has checked."""

import ctypes
import math
import os
import struct
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from distgemm.api import gemm
from distgemm.capi import host
from distgemm.capi.products import Pointers
from distgemm.capi.submatrices import REPLICATED, Dealing, Submatrix
from distgemm.errors import ArgumentError, UnsupportedError
from distgemm.layout.indices import Shape
from distgemm.layout.layouts import Layout, Replicated
from distgemm.problem.descriptor import GemmDesc
from distgemm.problem.elements import ElementType, element_type
from distgemm.runtime.adapters.pointers import Pointer, pointer_to
from distgemm.runtime.context import Context

_PRODUCT = struct.Struct("47i")  # scalapack.c's `product`: 8 ints, then 13 for each submatrix
_FORWARD_BELOW, _LOG = "DISTGEMM_SCALAPACK_FORWARD_BELOW", "DISTGEMM_SCALAPACK_LOG"


class _Grid(NamedTuple):
    context: Context
    forward_below: float
    logs: bool


@cache
def _attribute_key() -> int:
    """A grid's communicator carries its context, so BLACS_GRIDEXIT closes it."""
    key: int = host.mpi().Comm.Create_keyval(delete_fn=lambda comm, key, grid: grid.context.close())
    return key


def _settings() -> tuple[float, bool]:
    text, log = os.environ.get(_FORWARD_BELOW) or "0", os.environ.get(_LOG) or "0"
    try:
        volume = float(text)
    except ValueError:
        volume = math.nan
    if not volume >= 0:
        raise ArgumentError(f"{_FORWARD_BELOW} is {text!r}; give a value of m·n·k, such as 1e6")
    if log not in ("0", "1"):
        raise ArgumentError(f"{_LOG} is {log!r}; use 0 or 1")
    return volume, log == "1"


def _grid(handle: int, shape: Shape, place: Shape, current_device: int) -> _Grid:
    comm = host.mpi().Comm.f2py(handle)
    grid: _Grid | None = comm.Get_attr(_attribute_key())
    if grid is None:
        if comm.size != math.prod(shape) or divmod(comm.rank, shape[1]) != place:
            raise UnsupportedError(
                f"BLACS_GET gives a communicator in which the process at {place} of a {shape} grid is rank "
                f"{comm.rank} of {comm.size}; use netlib's BLACS, or one that numbers a grid by rows as it does"
            )
        context = host.open_context(host.communicator(handle), current_device)
        # A rank that forwards while another does not would wait for ever.
        settings = host.together(context, _settings, **{_FORWARD_BELOW: os.environ.get(_FORWARD_BELOW) or "0"})
        grid = _Grid(context, *settings)
        comm.Set_attr(_attribute_key(), grid)
    return grid


class _Part(NamedTuple):
    """This rank's part of a submatrix."""

    layout: Layout
    ld: int | None
    pointer: Pointer


class _Operand:
    def __init__(
        self, fields: Sequence[int], extents: Shape, grid: Shape, place: Shape, memory: Pointers, type_: ElementType
    ) -> None:
        row, column, _, _, m, n, imb, inb, mb, nb, rsrc, csrc, self._ld = fields
        self._starts = row, column
        self._place, self._memory, self._type = place, memory, type_
        whole = Dealing(m, imb, mb, rsrc, grid[0]), Dealing(n, inb, nb, csrc, grid[1])
        self._is_replicated = [axis.source == REPLICATED and axis.owners > 1 for axis in whole]
        self._axes, self._offsets = zip(*map(Dealing.part, whole, self._starts, extents, place))
        self.part = self._part(Submatrix(*self._axes), self._offsets)

    def _part(self, layout: Submatrix, offsets: Sequence[int]) -> _Part:
        if not layout.rows.count(self._place[0]) or not layout.columns.count(self._place[1]):
            return _Part(layout, None, pointer_to(0, -1, self._type.name))
        address, device = self._memory
        skipped = (offsets[0] + offsets[1] * self._ld) * self._type.size
        return _Part(layout, self._ld, pointer_to(address and address + skipped, device, self._type.name))

    def replicas(self) -> Iterator[_Part]:
        """Each whole copy of the submatrix, if there are several."""
        if all(self._is_replicated):
            all_here = Submatrix(*map(Dealing.all_at, self._axes, self._place))
            yield self._part(all_here, self._starts)._replace(layout=Replicated())
        elif any(self._is_replicated):
            side, axes, offsets = self._is_replicated.index(True), list(self._axes), list(self._offsets)
            offsets[side] = self._starts[side]
            for holder in range(axes[side].owners):
                axes[side] = axes[side].all_at(holder)
                yield self._part(Submatrix(*axes), offsets)


def pgemm(
    routine: str, trans: str, product: int, pointers: Pointers, alpha: int, beta: int, device: int, forwards: int
) -> None:
    """`alpha`, `beta` and `forwards` are addresses. Setting the last asks the caller to have ScaLAPACK multiply."""
    fields = _PRODUCT.unpack(ctypes.string_at(product, _PRODUCT.size))
    shape, place, (m, n, k), type_ = fields[1:3], fields[3:5], fields[5:8], element_type(routine[1])
    context, forward_below, logs = _grid(fields[0], shape, place, device)
    is_forwarded = m * n * k < forward_below
    if logs and context.rank == 0:
        who = "ScaLAPACK" if is_forwarded else f"the {context.backend} back end"
        host.note(f"{routine} {trans}, {m} x {n} x {k} on a {shape[0]} x {shape[1]} grid, by {who}")
    if is_forwarded:
        ctypes.c_int.from_address(forwards).value = 1
        return

    scalars = [np.frombuffer(ctypes.string_at(each, type_.size), type_.dtype).item() for each in (alpha, beta)]
    if not k or not scalars[0]:
        if scalars[1] == 1:
            return
        k = scalars[0] = 0  # neither factor counts, nor an infinite alpha
    stored = (m, k) if trans[0] == "N" else (k, m), (k, n) if trans[1] == "N" else (n, k), (m, n)
    a, b, c = (
        _Operand(fields[8 + 13 * i :][:13], stored[i], shape, place, pointers[2 * i :][:2], type_) for i in range(3)
    )
    _multiply(context, (m, n, k), trans, scalars, a.part, b.part, c.part, c.part)
    # Each holder of a replicated C has a share of the result. A product with k = 0 and beta = 1 hands them round.
    for replica in c.replicas():
        nothing = _Part(Replicated(), None, pointer_to(0, -1, type_.name))
        _multiply(context, (m, n, 0), "NN", (0, 1), nothing, nothing, c.part, replica)


def _multiply(context: Context, sizes: Shape, trans: str, scalars: Sequence[complex], *parts: _Part) -> None:
    a, b, c, d = parts
    fields: dict[str, Any] = {f"ld{x}": part.ld for x, part in zip("abcd", parts)}
    gemm(
        GemmDesc(*sizes, alpha=scalars[0], beta=scalars[1], trans_a=trans[0], trans_b=trans[1], order="col", **fields),
        a.pointer,
        b.pointer,
        c.pointer,
        None if d is c else d.pointer,
        a_layout=a.layout,
        b_layout=b.layout,
        c_layout=c.layout,
        out_layout=d.layout,
        stream=host.stream_for(context, 0),
        comm=context,
    )
