"""Where a call's result goes: its distribution, and the arrays that ranks have to allocate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from distgemm.errors import ArgumentError
from distgemm.layout.indices import Shape
from distgemm.layout.layouts import Layout, Root
from distgemm.layout.overlap import overlaps_itself
from distgemm.layout.view import View
from distgemm.problem.call import ArrayForm, Call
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
    new_arrays: tuple[ArrayForm | None, ...]  # what each rank allocates; None where it passed `out`


class PinnedResult(NamedTuple):
    """What a plan's result was made as. It stays so if a call leaves out the `out` or `c` that shaped it."""

    layouts: tuple[Layout, ...]
    type: ElementType


def completed_by_out(calls: Sequence[Call], layouts: Sequence[Layout], ndim: int) -> list[Layout]:
    forms = [call.form("out") for call in calls]
    if axis_count(forms) != ndim:
        raise ArgumentError(f"it has {axis_count(forms)} axes, but the result has {ndim}")
    return completed(layouts, forms)


def place_result(
    calls: Sequence[Call], layouts: Sequence[Layout], shape: Shape, type_: ElementType, has_device: bool
) -> Result:
    layout, distribution = layouts[0], simplest_holding(layouts[0]._distribute(shape, layouts))
    given = [call.form("out") for call in calls]
    check_pieces(layout, distribution, given, optional=True)
    if frozen := [rank for rank, form in enumerate(given) if form and form.view.size and not form.writable]:
        raise ArgumentError(f"the array is read-only on {name_ranks(frozen)}; pass a writable one")
    for view in {form.view for form in given if form}:
        if overlaps_itself(view):
            ranks = [rank for rank, form in enumerate(given) if form and form.view == view]
            raise ArgumentError(
                f"on {name_ranks(ranks)} the output overlaps itself (shape {view.shape}, strides "
                f"{view.strides}); give every matrix and element a place of its own"
            )

    first_a = next(form for call in calls if (form := call.form("a")))
    new_arrays: list[ArrayForm | None] = []
    for rank, (call, piece) in enumerate(zip(calls, distribution.lengths.T.tolist())):
        if given[rank] or (isinstance(layout, Root) and rank != layout.rank):
            new_arrays.append(None)
            continue
        like = call.form("a") or first_a
        view = View.dense(tuple(piece))
        new_arrays.append(ArrayForm(type_.name, type_.size, view, like.library, like.device))
    refs = local_refs("out", [old or new for old, new in zip(given, new_arrays)], type_, has_device)
    return Result(Operand("out", distribution, refs, type_, type_), tuple(layouts), tuple(new_arrays))
