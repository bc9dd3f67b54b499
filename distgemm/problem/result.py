"""Where a call's result goes: its distribution, and the arrays that ranks have to allocate."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from distgemm.errors import ArgumentError
from distgemm.layout.indices import Shape
from distgemm.layout.layouts import Layout, Root, Sharded
from distgemm.layout.overlap import overlaps_itself
from distgemm.layout.view import View
from distgemm.problem.call import ArraySpec, Call
from distgemm.problem.elements import ElementType
from distgemm.problem.operands import (
    Operand,
    axis_count,
    check_pieces,
    completed,
    local_refs,
    name_ranks,
    simplest_holding,
)


@dataclass(frozen=True)
class Result:
    operand: Operand
    layouts: tuple[Layout, ...]  # each rank's, with nothing left open
    new_arrays: tuple[ArraySpec | None, ...]  # what each rank allocates; None where it passed `out`
    shape: Shape = ()  # over all ranks, as the caller sees it


class PinnedResult(NamedTuple):
    """What a plan's result was made as. It stays so if a call leaves out the `out` or `c` that shaped it."""

    layouts: tuple[Layout, ...]
    type: ElementType | None = None


def completed_by_out(calls: Sequence[Call], layouts: Sequence[Layout], ndim: int) -> list[Layout]:
    specs = [call.spec("out") for call in calls]
    if axis_count(specs) != ndim:
        raise ArgumentError(f"it has {axis_count(specs)} axes, but the result has {ndim}")
    return completed(layouts, specs)


def inherited_shards(factors: Sequence[Operand], result_axes: Sequence[int]) -> Iterator[Sharded]:
    """The layouts that cut the result as a factor is cut. `result_axes` are the product's axes that it has."""
    for factor in factors:
        for axis, held in zip(factor.axes, factor.distribution.axes):
            if axis is not None and axis in result_axes and (sizes := held.shard_sizes()):
                yield Sharded(result_axes.index(axis), sizes)


def place_result(
    calls: Sequence[Call], layouts: Sequence[Layout], shape: Shape, type_: ElementType, has_device: bool
) -> Result:
    layout, distribution = layouts[0], simplest_holding(layouts[0]._distribute(shape, layouts))
    given = [call.spec("out") for call in calls]
    check_pieces(layout, distribution, given, optional=True)
    if frozen := [rank for rank, spec in enumerate(given) if spec and spec.view.size and not spec.writable]:
        raise ArgumentError(f"the array is read-only on {name_ranks(frozen)}; pass a writable one")
    for view in {spec.view for spec in given if spec}:
        if overlaps_itself(view):
            ranks = [rank for rank, spec in enumerate(given) if spec and spec.view == view]
            raise ArgumentError(
                f"on {name_ranks(ranks)} the output overlaps itself (shape {view.shape}, strides "
                f"{view.strides}); give every matrix and element a place of its own"
            )

    first_a = next(spec for call in calls if (spec := call.spec("a")))
    new_arrays: list[ArraySpec | None] = []
    for rank, (call, piece) in enumerate(zip(calls, distribution.lengths.T.tolist())):
        if given[rank] or (isinstance(layout, Root) and rank != layout.rank):
            new_arrays.append(None)
            continue
        like = call.spec("a") or first_a
        view = View.dense(tuple(piece))
        new_arrays.append(ArraySpec(type_.name, type_.size, view, like.library, like.device))
    refs = local_refs("out", [old or new for old, new in zip(given, new_arrays)], type_, has_device)
    return Result(Operand("out", distribution, refs, type_, type_), tuple(layouts), tuple(new_arrays), shape)


def without_axes(result: Result) -> Result:
    """The result of one element as the caller gets it from two vectors."""
    scalars = tuple(spec and spec._replace(view=View.dense(())) for spec in result.new_arrays)
    return replace(result, new_arrays=scalars, shape=())
