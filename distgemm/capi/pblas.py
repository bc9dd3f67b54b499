"""P?GEMM, P?SYRK and P?HERK, on arguments that ScaLAPACK has checked and that scalapack.c has routed to distgemm."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from distgemm.api import gemm
from distgemm.backends.host import Array, array_at
from distgemm.capi import host, structs
from distgemm.capi.products import Pointers
from distgemm.errors import UnsupportedError
from distgemm.layout.block_cyclic import cyclic
from distgemm.layout.cyclic_axis import CyclicAxis
from distgemm.layout.indices import Shape
from distgemm.layout.layouts import Layout, Replicated
from distgemm.problem.descriptor import GemmDesc
from distgemm.problem.elements import ElementType, element_type
from distgemm.problem.options import MatmulOptions
from distgemm.quantities import ceil_div
from distgemm.runtime.adapters.pointers import Pointer, pointer_to
from distgemm.runtime.context import Context

# pblas.h's structs. A `product` is a `process_grid`, then m, n and k, then three of `submatrix`.
_GRID = struct.Struct("5i")
_PRODUCT = struct.Struct("8i 13i 13i 13i")
_OPTIONS = {"": MatmulOptions(), "L": MatmulOptions(fill="lower"), "U": MatmulOptions(fill="upper")}  # by UPLO
_REPLICATED = -1  # as a source process: every process along the axis holds all of it
_UNDIVIDED = CyclicAxis(1, 1, 0, 1)  # any axis on one process, so that all share their plans

contexts: dict[int, Context] = {}  # by the Fortran handle of the grid's communicator


@cache
def _attribute_key() -> int:
    """The key of an MPI attribute that closes a grid's context when BLACS_GRIDEXIT frees its communicator."""
    key: int = host.mpi().Comm.Create_keyval(delete_fn=lambda comm, key, handle: contexts.pop(handle).close())
    return key


def open_grid(grid: int, is_priced_on_cpu: int, current_device: int, backend: int) -> None:
    """Opens the context of the `process_grid` at address `grid`, and writes its back end at `backend`, if given."""
    handle, rows, columns, row, column = _GRID.unpack(ctypes.string_at(grid, _GRID.size))
    comm = host.communicator(handle)
    if comm.size != rows * columns or comm.rank != row * columns + column:
        raise UnsupportedError(
            f"BLACS_GET gives a communicator in which the process at {row, column} of a {rows, columns} grid is rank "
            f"{comm.rank} of {comm.size}; use netlib's BLACS, or one that numbers a grid by rows as it does"
        )
    is_on_cpu = is_priced_on_cpu and os.environ.get("DISTGEMM_BACKEND", "").lower() in ("", "auto")
    context = contexts[handle] = host.open_context(comm, current_device, backend="cpu" if is_on_cpu else "auto")
    comm.Set_attr(_attribute_key(), handle)
    if backend:
        ctypes.c_int.from_address(backend).value = structs.number_of(context.backend, structs.BACKENDS)


class _Part(NamedTuple):
    """This rank's part of a submatrix."""

    layout: Layout
    ld: int | None
    pointer: Pointer


def _empty_part(layout: Layout, type_: ElementType) -> _Part:
    return _Part(layout, None, pointer_to(0, -1, type_.name))


def _side(axis: CyclicAxis, start: int, extent: int, place: int) -> tuple[CyclicAxis, int]:
    """The axis of the `extent` indices from `start` on, and their offset in this process's local array.

    Of a replicated axis each process stands for one run, so that no index has two holders.
    """
    if axis.owners == 1:
        return _UNDIVIDED, start
    if axis.source == _REPLICATED:
        run = max(ceil_div(extent, axis.owners), 1)
        return CyclicAxis(run, run, 0, axis.owners), start + place * run
    return axis.starting_at(start), axis.count_below(start, place)


def _all_at(axis: CyclicAxis, extent: int, place: int) -> CyclicAxis:
    """The axis with every index on the process at `place`."""
    return axis._replace(first=max(extent, 1), source=place)


class _LocalArray:
    """This rank's array of A, B or C, and the `part` of the submatrix that lies in it, as a slice of an Array does."""

    def __init__(
        self, fields: Sequence[int], extents: Shape, grid: Shape, place: Shape, memory: Pointers, type_: ElementType
    ) -> None:
        row, column, _, _, _, _, imb, inb, mb, nb, rsrc, csrc, self._ld = fields
        self._starts, self._extents = (row, column), extents
        self._place, self._memory, self._type = place, memory, type_
        self._is_replicated = rsrc == _REPLICATED and grid[0] > 1, csrc == _REPLICATED and grid[1] > 1
        rows, row_offset = _side(CyclicAxis(imb, mb, rsrc, grid[0]), row, extents[0], place[0])
        columns, column_offset = _side(CyclicAxis(inb, nb, csrc, grid[1]), column, extents[1], place[1])
        self._axes, self._offsets = (rows, columns), (row_offset, column_offset)
        self.part = self._part(self._axes, self._offsets)

    def _part(self, axes: Sequence[CyclicAxis], offsets: Sequence[int]) -> _Part:
        layout = cyclic(*axes)
        if not all(map(CyclicAxis.count_below, axes, self._extents, self._place)):
            return _empty_part(layout, self._type)
        address, device = self._memory
        skipped = (offsets[0] + offsets[1] * self._ld) * self._type.size
        return _Part(layout, self._ld, pointer_to(address and address + skipped, device, self._type.name))

    def replicas(self) -> Iterator[_Part]:
        """Each whole copy of the submatrix, if there are several."""
        if all(self._is_replicated):
            all_here = list(map(_all_at, self._axes, self._extents, self._place))
            yield self._part(all_here, self._starts)._replace(layout=Replicated())
        elif any(self._is_replicated):
            side, axes, offsets = self._is_replicated.index(True), list(self._axes), list(self._offsets)
            offsets[side] = self._starts[side]
            for holder in range(axes[side].owners):
                axes[side] = _all_at(axes[side], self._extents[side], holder)
                yield self._part(axes, offsets)

    def make_diagonal_real(self) -> None:
        """In this process's part."""
        held = [
            axis.indices(extent, place).members() for axis, extent, place in zip(self._axes, self._extents, self._place)
        ]
        _, rows, columns = np.intersect1d(held[0], held[1], assume_unique=True, return_indices=True)
        if len(rows):
            _clear(self.part.pointer, self._type.real, 2 * (rows + columns * self._ld) + 1)


def _clear(pointer: Pointer, type_: ElementType, offsets: Array) -> None:
    """Sets the elements at these ascending offsets to 0."""
    shape, device = (int(offsets[-1]) + 1,), pointer.spec.device
    if device is None:
        array_at(pointer.address, shape, type_.dtype, (type_.size,))[offsets] = 0
        return
    import cupy

    with cupy.cuda.Device(device):
        memory = cupy.cuda.UnownedMemory(pointer.address, shape[0] * type_.size, None, device)
        cupy.ndarray(shape, type_.dtype, cupy.cuda.MemoryPointer(memory, 0))[cupy.asarray(offsets)] = 0
        cupy.cuda.get_current_stream().synchronize()


def _scalar_at(address: int, type_: ElementType) -> complex:
    value: complex = array_at(address, (), type_.dtype, ()).item()
    return value


def multiply_submatrices(
    routine: str, trans: str, product: int, pointers: Pointers, alpha_address: int, beta_address: int
) -> None:
    """Multiplies the `product` at that address, on a grid that `open_grid` has opened.

    `trans` is TRANSA and TRANSB, and for a triangle its UPLO.
    """
    fields = _PRODUCT.unpack(ctypes.string_at(product, _PRODUCT.size))
    context, grid, place, (m, n, k) = contexts[fields[0]], fields[1:3], fields[3:5], fields[5:8]
    type_, is_hermitian = element_type(routine[1]), routine.endswith("HERK")
    alpha, beta = (_scalar_at(each, type_.real if is_hermitian else type_) for each in (alpha_address, beta_address))
    if not k or not alpha:
        if beta == 1:
            return
        k = alpha = 0  # neither factor counts, nor an infinite alpha
    a = _LocalArray(fields[8:21], (m, k) if trans[0] == "N" else (k, m), grid, place, pointers[0:2], type_)
    b = _LocalArray(fields[21:34], (k, n) if trans[1] == "N" else (n, k), grid, place, pointers[2:4], type_)
    c = _LocalArray(fields[34:47], (m, n), grid, place, pointers[4:6], type_)
    # HERK takes the diagonal's imaginary parts for 0 whatever they hold, and leaves none that rounding has made.
    if is_hermitian and beta:
        c.make_diagonal_real()
    _multiply(context, (m, n, k), trans, alpha, beta, a.part, b.part, c.part, c.part)
    if is_hermitian:
        c.make_diagonal_real()
    # Each holder of a replicated C has a share of the result. A product with k = 0 and beta = 1 copies them to all.
    for replica in c.replicas():
        nothing = _empty_part(Replicated(), type_)
        _multiply(context, (m, n, 0), "NN" + trans[2:], 0, 1, nothing, nothing, c.part, replica)


def _multiply(context: Context, sizes: Shape, trans: str, alpha: complex, beta: complex, *parts: _Part) -> None:
    a, b, c, d = parts
    desc = GemmDesc(
        *sizes,
        alpha=alpha,
        beta=beta,
        trans_a=trans[0],
        trans_b=trans[1],
        lda=a.ld,
        ldb=b.ld,
        ldc=c.ld,
        ldd=d.ld,
        order="col",
    )
    gemm(
        desc,
        a.pointer,
        b.pointer,
        c.pointer,
        None if d is c else d.pointer,
        a_layout=a.layout,
        b_layout=b.layout,
        c_layout=c.layout,
        out_layout=d.layout,
        options=_OPTIONS[trans[2:]],
        stream=host.stream_for(context, 0),
        comm=context,
    )
    if os.environ.get("DISTGEMM_SCALAPACK_LOG") == "1" and context.backend == "cuda" and not context.rank:
        latest = context._dispatcher.cache.latest
        for line in (latest.outcomes if latest else []) or ["it ran natively: emulation is off, or not priced faster"]:
            print(f"distgemm: {line}", file=sys.stderr, flush=True)
