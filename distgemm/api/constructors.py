"""The functions that make Arrays."""

from typing import Any

import numpy as np

from distgemm.api.arrays import Array, assembled, moved, placed
from distgemm.api.communicators import rank_and_size, refusing
from distgemm.errors import ArgumentError, MemoryLimitError, UnsupportedError
from distgemm.layout.layouts import Layout, Replicated, Root, checked_shape, whole_number
from distgemm.problem.call import checked_layout
from distgemm.problem.elements import element_type, opaque_type
from distgemm.runtime.adapters.cupy_arrays import cupy_dtype
from distgemm.runtime.adapters.torch_tensors import untraced
from distgemm.runtime.context import context_for


@untraced
def empty(
    shape: Any, layout: Layout, dtype: Any = "float64", order: str = "C", device: str = "cpu", comm: Any = None
) -> Array:
    """An Array of that global shape whose elements are not set: NumPy's on "cpu", and CuPy's on "cuda"."""
    return _allocated("empty", shape, layout, dtype, order, device, comm)


@untraced
def zeros(
    shape: Any, layout: Layout, dtype: Any = "float64", order: str = "C", device: str = "cpu", comm: Any = None
) -> Array:
    """An Array of zeros. The arguments are those of `empty`."""
    return _allocated("zeros", shape, layout, dtype, order, device, comm)


@untraced
def distribute(x: Any, layout: Layout, root: int | None = None, comm: Any = None) -> Array:
    """A new Array with the elements of `x`, which is whole on every rank, or on `root`. Collective."""
    rank, _ = rank_and_size(comm)
    with refusing(comm):
        if isinstance(x, Array):
            raise ArgumentError("x is an Array already; change its layout with `.to`")
        checked_layout(layout, "layout")
        source = Replicated() if root is None else Root(whole_number(root, "root"))
        shape = () if root is None and getattr(x, "ndim", None) == 0 else None
        if shape is not None:
            layout._numbered(0, {})
    return moved(x if root is None or root == rank else None, source, layout, comm, None, layout, shape)


def _allocated(function: str, shape: Any, layout: Any, dtype: Any, order: Any, device: Any, comm: Any) -> Array:
    """`function` is NumPy's and CuPy's. Only the first array on a GPU communicates: it opens the context."""
    rank, ranks = rank_and_size(comm)
    is_on_gpu = isinstance(device, str) and device == "cuda"
    gpu = context_for(comm).device if is_on_gpu else None
    with refusing(comm):
        shape = checked_shape(shape)
        layout = placed(checked_layout(layout, "layout"), shape, rank, ranks)
        if not isinstance(order, str) or order not in ("C", "F"):
            raise ArgumentError(f"order is {order!r}; use 'C' or 'F'")
        if not isinstance(device, str) or device not in ("cpu", "cuda"):
            raise ArgumentError(f"device is {device!r}; use 'cpu' or 'cuda', which is the context's GPU")
        if is_on_gpu and gpu is None:
            raise UnsupportedError("device is 'cuda', but the context's back end is cpu; use device='cpu'")
        piece = layout._held_below(shape, shape, rank, ranks)
        if not shape and isinstance(layout, Root) and layout.rank != rank:
            piece = (0,)
        local = _new_piece(function, piece, _dtype(dtype), order, gpu)
    return assembled(local, layout, shape, comm, rank, ranks)


def _new_piece(function: str, piece: tuple[int, ...], dtype: np.dtype[Any], order: str, gpu: int | None) -> Any:
    try:
        if gpu is None:
            return getattr(np, function)(piece, dtype, order)
        import cupy

        with cupy.cuda.Device(gpu):
            return getattr(cupy, function)(piece, cupy_dtype(dtype.name), order)
    except (MemoryError, ValueError) as error:
        raise MemoryLimitError(
            f"no memory for a piece of shape {piece} and type {dtype} ({error}); choose a layout that divides it"
        ) from None


def _dtype(dtype: Any) -> np.dtype[Any]:
    """Any type that distgemm multiplies or moves."""
    try:
        return element_type(dtype, "dtype").dtype
    except UnsupportedError as error:
        try:
            movable = np.dtype(dtype)
        except (TypeError, ValueError):
            raise error from None
        if isinstance(dtype, str) and dtype != movable.name:  # a short name may mean another type in C
            raise
        return opaque_type(movable).dtype
