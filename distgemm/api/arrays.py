"""`Array`: this rank's plain array together with its place in the whole."""

from collections.abc import Callable, Mapping, Sequence
from operator import index
from typing import Any, NoReturn, final

import numpy as np
from numpy.typing import NDArray

import distgemm  # for `matmul`, whose module imports this one
from distgemm.api.communicators import rank_and_size, refuse, refusing
from distgemm.errors import ArgumentError
from distgemm.layout.block_cyclic import Cyclic
from distgemm.layout.indices import Shape
from distgemm.layout.layouts import Box, Layout, Replicated, Root, checked_shape, whole_number
from distgemm.layout.view import View
from distgemm.problem.call import ArraySpec, checked_layout
from distgemm.problem.operands import about, completed, numbered, read_distribution, unanimous
from distgemm.problem.options import MatmulOptions
from distgemm.problem.result import Result
from distgemm.runtime.adapters import ADAPTERS, adapter_for, allocate, spec_of_array
from distgemm.runtime.adapters.conjugates import Conjugate
from distgemm.runtime.adapters.torch_tensors import TORCH, untraced
from distgemm.runtime.arguments import Keywords
from distgemm.runtime.context import context_for

_WHOLE, _NO_OPTIONS = Replicated(), MatmulOptions()


class _NotPlainError(ArgumentError, TypeError):
    """NumPy's callers expect a TypeError, and distgemm's an error of its own."""


@final
class Array:
    """A distributed array: this rank's plain array, its layout, the global shape and the communicator.

    It makes no copy, and is collective only where the ranks' pieces have to tell the shape, or under `Root` the type.
    It has no elementwise arithmetic: do that on `local`. With `mpirun -n 4`, and some rows on each rank:

        V = Array(stripe, Sharded(0))
        S = V.H @ V
    """

    __slots__ = ("__weakref__", "_comm", "_is_conjugate", "_layout", "_rank", "_ranks", "_shape", "_stored")
    __array_ufunc__ = None  # so that `plain @ Array` comes here, and `plain + Array` is an error
    __iter__ = None
    _stored: Any  # what `local` is, or the conjugate of
    _layout: Layout  # with its axes numbered; with the shape, it tells every index
    _shape: Shape
    _comm: Any  # as the caller passed it
    _is_conjugate: bool
    _rank: int
    _ranks: int

    @untraced
    def __init__(self, local: Any, layout: Layout, shape: Any = None, comm: Any = None) -> None:
        self._comm, self._is_conjugate = comm, False
        self._rank, self._ranks = rank_and_size(comm)
        with refusing(comm):
            checked_layout(layout, "layout")
            shape = None if shape is None else checked_shape(shape)
            with about("local"):
                local, spec = _plain(local)
            if layout._shows_shape(shape is not None) or self._ranks == 1:
                if spec is None:
                    raise ArgumentError("local is None; pass an array, with an extent of 0 if this rank holds nothing")
                self._layout, self._shape = self._own_geometry(layout, tuple(local.shape), shape)
                self._stored = _shaped(local, self._layout, self._shape, self._rank, self._ranks)
                return
        mine = spec, None if local is None else len(local.shape), layout, shape
        specs, ndims, layouts, shapes = zip(*context_for(comm, local)._dispatcher.together(lambda: mine))
        found = array_of_pieces(local, specs, ndims, layouts, comm, self._rank)
        if (shape := unanimous(shapes, "shape")) not in (None, found.shape):
            raise ArgumentError(f"shape is {shape}, but the ranks' pieces make up {found.shape}")
        self._stored, self._layout, self._shape = found._stored, found._layout, found._shape

    def _own_geometry(self, layout: Layout, piece: Shape, shape: Shape | None) -> tuple[Layout, Shape]:
        """The layout and the shape, from what this rank knows."""
        if isinstance(layout, Box):
            layout = layout._completed([piece], 0)
        if shape is None:
            shape = layout._numbered(len(piece), {})._shape_around(piece)
        layout = placed(layout, shape, self._rank, self._ranks)
        due = layout._held_below(shape, shape, self._rank, self._ranks)
        if piece != due and not (0 in piece and 0 in due):
            raise ArgumentError(
                f"local has shape {piece} where {due} is due, as the part of rank {self._rank} of {shape} under "
                f"{layout}; check the array, or name the layout it has (uneven shards need `sizes`, or no `shape`)"
            )
        return layout, shape

    @property
    def local(self) -> Any:
        """This rank's elements, with an extent of 0 where it holds none. Those of `H` are a copy."""
        stored = self._stored
        if not self._is_conjugate:
            return stored
        if ADAPTERS[type(stored)] is TORCH:
            return stored.conj().clone()
        return stored.conj() if _is_complex(stored) else stored.copy()

    @local.setter
    def local(self, value: Any) -> None:
        """Lets `A.local *= 2` through, which has changed the elements already."""
        if value is not self._stored:
            raise AttributeError("`local` cannot be replaced; write `A.local[...] = x` (not on `H`), or make an Array")

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def shape(self) -> Shape:
        """Of the whole array."""
        return self._shape

    @property
    def dtype(self) -> Any:
        return self._stored.dtype

    @property
    def ndim(self) -> int:
        return len(self._shape)

    def indices(self, axis: int) -> NDArray[np.int64]:
        """The global indices of `local` along that axis."""
        if not -self.ndim <= whole_number(axis, "axis", None) < self.ndim:
            raise ArgumentError(f"axis is {axis}, but the Array has {self.ndim} axes")
        return self._layout._own_region(self._shape, self._rank, self._ranks)[axis].members()

    def __getitem__(self, key: Any) -> "Array":
        """The view that slices of step 1 select."""
        shape, layout, rank, ranks = self._shape, self._layout, self._rank, self._ranks
        try:
            starts, stops = _bounds(key, shape)
        except ArgumentError as error:
            refuse(self._comm, error)
        own = map(slice, layout._held_below(starts, shape, rank, ranks), layout._held_below(stops, shape, rank, ranks))
        sliced = layout._sliced(starts, stops, shape, ranks)
        extents = tuple([stop - start for start, stop in zip(starts, stops)])
        return self._view(self._stored[(*own, ...)], sliced, extents)

    @property
    def T(self) -> "Array":
        """The view with its axes reversed."""
        return self._permuted(tuple(range(self.ndim))[::-1])

    @property
    def mT(self) -> "Array":
        """The view with its last two axes swapped."""
        ndim = len(self._shape)
        if ndim < 2:
            refuse(self._comm, ArgumentError(f"mT needs two or more axes, but the Array has {ndim}; use T"))
        return self._permuted((*range(ndim - 2), ndim - 1, ndim - 2))

    @property
    def H(self) -> "Array":
        """The conjugate of `mT`, or of a vector. A product reads it in place."""
        view = self.mT if len(self._shape) > 1 else self.T
        view._is_conjugate = not self._is_conjugate
        return view

    def _permuted(self, order: tuple[int, ...]) -> "Array":
        stored = self._stored
        if len(order) > 1:
            stored = stored.permute(order) if ADAPTERS[type(stored)] is TORCH else stored.transpose(order)
        return self._view(stored, self._layout._permuted(order), tuple([self._shape[axis] for axis in order]))

    def _view(self, stored: Any, layout: Layout, shape: Shape) -> "Array":
        view = assembled(stored, layout, shape, self._comm, self._rank, self._ranks)
        view._is_conjugate = self._is_conjugate
        return view

    def _taken_apart(self) -> tuple[Any, Layout]:
        """The array and the layout that a call passes on: conjugated in place, and with the sizes of all shards."""
        stored = self._stored
        if self._is_conjugate and _is_complex(stored):
            adapter = ADAPTERS[type(stored)]
            stored = stored.conj() if adapter is TORCH else Conjugate(stored, adapter)
        return stored, self._layout._sized(self._shape, self._ranks)

    @untraced
    def to(self, layout: Layout) -> "Array":
        """A new Array in that layout. Collective."""
        return self._moved(layout, self._comm)

    def _moved(self, layout: Any, comm: Any, stream: Any = None) -> "Array":
        with refusing(comm):
            layout = checked_layout(layout, "the new layout")._numbered(self.ndim, {})
        return moved(*self._taken_apart(), layout._sized(self._shape, self._ranks), comm, stream, layout, self._shape)

    @untraced
    def gather(self, root: int | None = None) -> Any:
        """The whole as a new plain array: on every rank, or on `root` while the others get None. Collective."""
        with refusing(self._comm):
            layout = _WHOLE if root is None else Root(whole_number(root, "root"))
        whole = self._moved(layout, self._comm)
        return whole._stored if root is None or root == self._rank else None

    def __matmul__(self, other: Any) -> "Array":
        product: Array = distgemm.matmul(self, other)
        return product

    def __rmatmul__(self, other: Any) -> "Array":
        product: Array = distgemm.matmul(other, self)
        return product

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise _NotPlainError(
            "an Array is spread over the ranks; use `.local` for this rank's elements, or `.gather()` for the whole"
        )

    def __repr__(self) -> str:
        return f"Array(shape={self._shape}, dtype={self.dtype}, layout={self._layout})"


def assembled(stored: Any, layout: Layout, shape: Shape, comm: Any, rank: int, ranks: int) -> Array:
    """The Array of parts that are known to fit."""
    array = object.__new__(Array)
    array._stored, array._layout, array._shape, array._is_conjugate = stored, layout, shape, False
    array._comm, array._rank, array._ranks = comm, rank, ranks
    return array


def array_of_pieces(
    local: Any,
    specs: Sequence[ArraySpec | None],
    ndims: Sequence[int | None],
    layouts: Sequence[Layout],
    comm: Any,
    rank: int,
    names: Callable[[int], Mapping[str, int]] = lambda ndim: {},
) -> Array:
    """The Array that all ranks' pieces make up. `names` gives the axes' names for a number of axes."""
    if (ndim := unanimous(ndims, "the number of axes")) is None:
        raise ArgumentError("every rank passed None; pass an array")
    unanimous([each and each.dtype for each in specs], "the type")
    everyone, ranks = numbered(layouts, ndim, names(ndim)), len(specs)
    shape = read_distribution(everyone, specs).shape[:ndim]
    layout = completed(everyone, specs)[rank]
    if everyone[rank] != layout:
        layout = layout._simplified(shape, ranks)
    local = empty_like(next(filter(None, specs)), ndim) if local is None else local
    return assembled(_shaped(local, layout, shape, rank, ranks), layout, shape, comm, rank, ranks)


def _shaped(local: Any, layout: Layout, shape: Shape, rank: int, ranks: int) -> Any:
    """The piece, with the extents that are due if it is empty."""
    due = layout._held_below(shape, shape, rank, ranks)
    return local if tuple(local.shape) == due or not shape else local.reshape(due)


def placed(layout: Layout, shape: Shape, rank: int, ranks: int) -> Layout:
    """The layout with its axes numbered. It is checked against the shape as far as one rank can."""
    layout = layout._numbered(len(shape), {})
    if isinstance(layout, Cyclic):  # whose region would take as long to list as the array is large
        layout._place(rank, ranks)
    elif ranks == 1 and shape:
        layout._distribute(shape, [layout])
    else:
        layout._own_region(shape, rank, ranks)
    return layout


def result_piece(local: Any, result: Result, ndim: int, like: Any = None) -> Any:
    """What a call returned, as an Array's `local`. `like` gives the kind of array where no rank has allocated one."""
    if local is None:
        kind, type_ = next(filter(None, result.new_arrays), None) or spec_of_array(like), result.operand.type
        return empty_like(kind._replace(dtype=type_.name, itemsize=type_.size), ndim)
    return local if ndim else local.reshape(())


def moved(
    x: Any, source: Layout, dest: Layout, comm: Any, stream: Any, stated: Layout, shape: Shape | None = None
) -> Array:
    """Collective. The Array that redistributing gives. Its layout is `stated`, which `dest` spells out."""
    context = context_for(comm, x)
    keywords = Keywords(source, _WHOLE, None, dest, _NO_OPTIONS, "auto", is_redistribution=True)
    dispatcher = context._dispatcher
    local, result = dispatcher.call_for_result(dispatcher.cache, keywords, (x, None, None, None), 1, None, stream)
    shape = result.operand.distribution.shape if shape is None else shape
    layout = stated._numbered(len(shape), {})
    return assembled(result_piece(local, result, len(shape)), layout, shape, comm, context.rank, context.size)


def empty_like(spec: ArraySpec, ndim: int) -> Any:
    """An array of the spec's type and library that has no elements."""
    spec = spec._replace(view=View.dense((0,) * max(ndim, 1)))
    return adapter_for(spec).export(allocate(spec, 0)[0], spec)


def _plain(local: Any) -> tuple[Any, ArraySpec | None]:
    """The array and its spec. One that cannot make views of itself is seen through NumPy or CuPy."""
    if local is None:
        return None, None
    if isinstance(local, Array):
        raise ArgumentError("it is an Array already; pass its `.local`, or change its layout with `.to`")
    spec = spec_of_array(local)
    return local if hasattr(local, "transpose") else ADAPTERS[type(local)].read(local)[2], spec


def _is_complex(array: Any) -> bool:
    is_complex: bool = array.is_complex() if ADAPTERS[type(array)] is TORCH else array.dtype.kind == "c"
    return is_complex


def _bounds(key: Any, shape: Shape) -> tuple[Shape, Shape]:
    """The start and the stop along each axis. Bounds are clipped as NumPy's are."""
    slices = list(key) if type(key) is tuple else [key]
    for place, each in enumerate(slices):
        if each is ...:
            slices[place : place + 1] = [slice(None)] * (len(shape) + 1 - len(slices))
            break
    if len(slices) > len(shape):
        raise ArgumentError(f"{len(slices)} slices were given, but the Array has {len(shape)} axes")
    starts, stops = [0] * len(shape), list(shape)
    for axis, each in enumerate(slices):
        if type(each) is not slice:
            raise ArgumentError(f"an Array takes only slices, not {each!r:.60}; use i:i + 1, or index its `.local`")
        try:
            if each.step is not None and index(each.step) != 1:
                raise ArgumentError(f"a slice of an Array must have step 1, not {each.step}; step through `.local`")
            start, stop, _ = each.indices(shape[axis])
        except TypeError:
            raise ArgumentError(f"the bounds and the step of {each} must be integers") from None
        starts[axis], stops[axis] = start, max(start, stop)
    return tuple(starts), tuple(stops)
