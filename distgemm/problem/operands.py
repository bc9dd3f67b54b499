"""One array as all ranks hold it, checked and put together from their calls."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod
from typing import TypeVar

import numpy as np

from distgemm.errors import ArgumentError, DistGemmError
from distgemm.layout.distribution import Axis, Distribution, Holding, Mask
from distgemm.layout.indices import EMPTY, IndexSet, Shape
from distgemm.layout.layouts import Layout, Root
from distgemm.layout.view import Order, View
from distgemm.problem.call import ArraySpec
from distgemm.problem.elements import ElementType
from distgemm.problem.refs import Ref

Specs = Sequence[ArraySpec | None]  # by rank
_Value = TypeVar("_Value")
_ONE = IndexSet.span(0, 1)


@dataclass(frozen=True)
class Operand:
    """Axes are in the product's order: the batch axes, then rows and columns after any transpose."""

    name: str
    distribution: Distribution
    refs: tuple[Ref | None, ...]  # each rank's piece
    stored: ElementType
    type: ElementType  # in which it travels and is read
    axes: tuple[int | None, ...] = ()  # the product's axis for each of its own; None where it is broadcast
    conjugate: bool = False
    snapshots: frozenset[int] = frozenset()  # ranks whose output would overwrite their piece
    scales: tuple["Operand", ...] = ()  # that go wherever its tiles do
    passed_axes: tuple[int | None, ...] = ()  # the caller's axis for each of its own; None where it was added
    block: Shape = ()  # of a block scale: the indices of the product that one element spans, along each axis

    @cached_property
    def order(self) -> Order:
        """The order of axes in every message and buffer: that of the largest piece, to spare transposes."""
        largest = self.refs[int(self.distribution.sizes.argmax())]
        return largest.view.order if largest else tuple(range(len(self.distribution.shape)))

    @property
    def block_scale(self) -> "Operand | None":
        return next((each for each in self.scales if each.block), None)

    @cached_property
    def on_host(self) -> Mask:
        return np.array([ref is not None and ref.on_host for ref in self.refs])

    def reshaped(self, ndim: int, transpose: bool = False, missing: int | None = None) -> "Operand":
        """The operand with leading axes of extent 1, up to `ndim`, and its last two swapped on request.

        `missing` is the place of a matrix axis that it lacks, as the result does beside a vector.
        """
        order = [*range(ndim - 2), *((ndim - 1, ndim - 2) if transpose else (ndim - 2, ndim - 1))]
        if missing is not None:
            order.insert(missing, order.pop(0))
        return self.permuted(order)

    def permuted(self, order: Sequence[int]) -> "Operand":
        """The operand with leading axes of extent 1, up to as many as `order` has, and then in that order."""
        old = self.distribution
        added = len(order) - len(old.shape)
        axes = [Axis.same(_ONE, old.ranks)] * added + list(old.axes)
        distribution = Distribution((1,) * added + old.shape, axes, old.holding).permute(order)

        def reshape(view: View) -> View:
            return View(view.offset, (1,) * added + view.shape, (0,) * added + view.strides).permute(order)

        changed = {ref: ref and ref.seen_as(reshape(ref.view)) for ref in set(self.refs)}
        origins = (None,) * added + (self.passed_axes or tuple(range(len(old.shape))))
        refs, passed_axes = tuple(changed[ref] for ref in self.refs), tuple(origins[axis] for axis in order)
        return replace(self, distribution=distribution, refs=refs, passed_axes=passed_axes)

    def without_repeats(self) -> "Operand":
        """The operand with extent 1 on each batch axis that no rank cuts and that has stride 0 on all."""
        shape, axes, refs = list(self.distribution.shape), list(self.distribution.axes), self.refs
        for number, extent in enumerate(shape[:-2]):
            if extent < 2 or any(part.size not in (0, extent) for part in axes[number].parts):
                continue
            if any(ref and ref.view.strides[number] for ref in refs):
                continue
            shape[number] = 1
            axes[number] = axes[number].map(lambda part: _ONE if part else EMPTY)
            refs = tuple(ref and ref.seen_as(_with_extent_one(ref.view, number)) for ref in refs)
        distribution = Distribution(tuple(shape), axes, self.distribution.holding)
        return replace(self, distribution=distribution, refs=refs)

    def along(self, axes: Sequence[int], extents: Shape) -> "Operand":
        """The operand tied to the product's axes, and broadcast wherever its extent falls short."""
        tied = [axis if own == extents[axis] else None for axis, own in zip(axes, self.distribution.shape)]
        return replace(self, axes=tuple(tied))

    def wanted_by(self, tiles: Distribution) -> Distribution:
        """The part of this operand that each rank's tile of the product reads."""
        axes = [Axis.same(_ONE, tiles.ranks) if axis is None else tiles.axes[axis] for axis in self.axes]
        if self.block:
            axes = [axis.map(partial(IndexSet.coarsened, length=length)) for axis, length in zip(axes, self.block)]
        return Distribution(self.distribution.shape, axes).only(tiles.sizes > 0)


def _with_extent_one(view: View, axis: int) -> View:
    return view._replace(shape=(*view.shape[:axis], 1, *view.shape[axis + 1 :]))


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Names `subject` in any error raised inside."""
    try:
        yield
    except DistGemmError as error:
        raise type(error)(f"{subject}: {error}") from None


def name_ranks(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - 4} more" if len(ranks) > 4 else ""
    return ", ".join(f"rank {rank}" for rank in ranks[:4]) + more


def unanimous(values: Sequence[_Value | None], what: str, *, absent_counts: bool = False) -> _Value | None:
    """The value that every rank gave. None abstains, unless `absent_counts`."""
    votes = Counter(value for value in values if absent_counts or value is not None)
    if len(votes) > 1:
        (usual, _), (odd, _) = votes.most_common(2)
        holders = [[rank for rank, value in enumerate(values) if value == each] for each in (odd, usual)]
        raise ArgumentError(
            f"the ranks disagree on {what}: {odd} on {name_ranks(holders[0])}, but {usual} on "
            f"{name_ranks(holders[1])}; every rank must pass the same"
        )
    return next(iter(votes), None)


def axis_count(specs: Specs) -> int | None:
    return unanimous([spec and len(spec.view.shape) for spec in specs], "the number of axes")


def numbered(layouts: Sequence[Layout], ndim: int, names: Mapping[str, int]) -> list[Layout]:
    by_layout = {layout: layout._numbered(ndim, names) for layout in set(layouts)}
    everyone = [by_layout[layout] for layout in layouts]
    unanimous([layout._common() for layout in everyone], "the layout")
    return everyone


def completed(layouts: Sequence[Layout], specs: Specs) -> list[Layout]:
    pieces = [spec and spec.view.shape for spec in specs]
    if layouts[0]._common() is layouts[0]:
        return [layouts[0]._completed(pieces, 0)] * len(layouts)
    return [layout._completed(pieces, rank) for rank, layout in enumerate(layouts)]


def read_distribution(layouts: Sequence[Layout], specs: Specs) -> Distribution:
    """The distribution of an input, with its global shape read from the ranks' pieces."""
    layouts = completed(layouts, specs)
    shape = layouts[0]._global_shape([spec and spec.view.shape for spec in specs])
    distribution = layouts[0]._distribute(shape, layouts)
    check_pieces(layouts[0], distribution, specs, optional=False)
    return distribution


def check_pieces(layout: Layout, distribution: Distribution, specs: Specs, *, optional: bool) -> None:
    wrong: dict[int, Shape] = {}
    for rank, (spec, due) in enumerate(zip(specs, map(tuple, distribution.lengths.T.tolist()))):
        if spec is None:
            if prod(due) and not optional:
                raise ArgumentError(f"rank {rank} passed None, but {layout} gives it a piece of shape {due}")
        elif isinstance(layout, Root) and rank != layout.rank and spec.view.size:
            raise ArgumentError(f"rank {rank} passed an array, but under {layout} it must pass None")
        elif spec.view.shape != due and (spec.view.size or prod(due)):
            wrong[rank] = due
    if wrong:
        rank, due = next(iter(wrong.items()))
        spec = specs[rank]
        others = f" (so do not fit: {name_ranks(list(wrong)[1:])})" if len(wrong) > 1 else ""
        raise ArgumentError(
            f"rank {rank} passed shape {spec and spec.view.shape} where {due} is due, as its part of "
            f"{distribution.shape} under {layout}{others}; check the array, or name the layout it has"
        )


def local_refs(name: str, specs: Specs, stored: ElementType, has_device: bool) -> tuple[Ref | None, ...]:
    return tuple(
        Ref(name, stored, spec.view, spec.conjugated, has_device and spec.device is None)
        if spec and spec.view.size
        else None
        for spec in specs
    )


def simplest_holding(distribution: Distribution) -> Distribution:
    """A lone addend is the whole array."""
    lone = distribution.ranks == 1 and distribution.holding is Holding.ADDENDS
    return distribution.holding_as(Holding.REPLICAS) if lone else distribution
