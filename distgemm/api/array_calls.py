"""Calls that have Arrays among their arguments: these are taken apart, and the result is put together."""

from collections.abc import Sequence
from typing import Any

from distgemm.api.arrays import Array, assembled, result_piece
from distgemm.api.communicators import common_comm, refuse
from distgemm.errors import ArgumentError
from distgemm.layout.indices import Shape
from distgemm.layout.layouts import CHEAPEST, Box, Layout, Partial, Replicated, Sharded
from distgemm.problem.axes import axis_names
from distgemm.problem.call import OUT, ROLES, checked_layout
from distgemm.problem.descriptor import MATRIX_AXES
from distgemm.problem.operands import about
from distgemm.problem.result import Result
from distgemm.runtime.arguments import Keywords
from distgemm.runtime.context import Context, context_for

# The default of the layout keywords. Its identity tells it from a Replicated() that the caller wrote.
UNSTATED = Replicated()
_C = ROLES.index("c")
_MATRICES, _VECTORS = range(OUT + 1), range(OUT + 1, len(ROLES))


def comm_and_context(operands: Sequence[Any], comm: Any) -> tuple[Any, Context]:
    """The `comm` of a call on these operands, which its result keeps, and the context that runs it."""
    owners = [each._comm for each in operands if type(each) is Array]
    if owners:
        is_shared = (comm is None or comm is owners[0]) and len(set(map(id, owners))) == 1
        comm = owners[0] if is_shared else common_comm(owners, comm)
    first = operands[0]
    return comm, context_for(comm, first._stored if type(first) is Array else first)


def check_layout(array: Array, stated: Any, keyword: str, names: dict[str, int], remedy: str = "leave it out") -> None:
    """Raises on this rank alone if the `stated` layout is not the Array's. It may leave open what the Array shows."""
    own, shape, ranks = array._layout, array._shape, array._ranks
    if stated is own:
        return
    checked_layout(stated, keyword)
    with about(keyword):
        layout = stated._numbered(len(shape), names)
    if isinstance(layout, Sharded) and isinstance(own, Sharded):
        is_same = layout.axis == own.axis and layout.sizes in (None, own._shard_sizes(shape, ranks))
    elif isinstance(layout, Box):
        is_same = layout._completed([tuple(array._stored.shape)], 0) == own
    else:
        is_same = layout == own
    if not is_same:
        raise ArgumentError(f"{keyword} is {stated}, which contradicts the Array's layout, {own}; {remedy}")


def product_names(role: str, options: Any, ndim: int) -> dict[str, int]:
    """The axes that names stand for in an operand of a product."""
    if role not in MATRIX_AXES or not ndim:
        return {}
    if ndim == 1:
        return {"k": 0} if role in ("a", "b") else {"m": 0, "n": 0}
    flags = f"transpose_{role}", f"conjugate_transpose_{role}"
    return axis_names(*MATRIX_AXES[role], ndim, any(getattr(options, each, False) for each in flags), ndim > 2)


def check_operand(array: Array, stated: Any, place: int, options: Any, is_planned: bool = False) -> None:
    """`check_layout` for A, B, C or `out` of a product, whose axes have names."""
    role = ROLES[place]
    names = product_names(role, options, array.ndim)
    if is_planned:
        check_layout(
            array, stated, f"the plan's {role}_layout", names, "move it there with `.to`, or make another plan"
        )
    else:
        check_layout(array, stated, f"{role}_layout", names)


def read_product(keywords: Keywords, operands: Sequence[Any], comm: Any, stream: Any) -> tuple[Keywords, list[Any]]:
    """The keywords and the plain arrays that stand for those of `matmul`."""
    layouts, arrays = list(keywords[: OUT + 1]), list(operands)
    for place in _MATRICES:
        if type(array := operands[place]) is Array:
            stated = layouts[place]
            if stated is not UNSTATED and stated is not None:
                try:
                    check_operand(array, stated, place, keywords.options)
                except ArgumentError as error:
                    refuse(comm, error)
            arrays[place], layouts[place] = array._taken_apart()
    if layouts[OUT] is UNSTATED and operands[OUT] is None and gives_array(operands):
        if type(operands[_C]) is Array:
            layouts[OUT] = operands[_C]._layout
        elif layouts[_C] is not None:
            layouts[OUT] = layouts[_C]
        elif operands[_C] is None:
            layouts[OUT] = CHEAPEST
    replicate_vectors(arrays, comm, stream)
    return Keywords._make([*layouts, *keywords[OUT + 1 :]]), arrays


def read_planned(layouts: Sequence[Layout], options: Any, operands: Sequence[Any], comm: Any, stream: Any) -> list[Any]:
    """The plain arrays that stand for those of a plan's call. `layouts` are the plan's, by role."""
    arrays = list(operands)
    for place in _MATRICES:
        if type(array := operands[place]) is Array:
            arrays[place], layout = array._taken_apart()
            if layout != layouts[place]:
                try:
                    check_operand(array, layouts[place], place, options, is_planned=True)
                except ArgumentError as error:
                    refuse(comm, error)
    replicate_vectors(arrays, comm, stream)
    return arrays


def replicate_vectors(arrays: list[Any], comm: Any, stream: Any) -> None:
    """Makes the bias and the scales plain, and whole on every rank. They are small beside the product."""
    for place in _VECTORS:
        if type(array := arrays[place]) is Array:
            if array._ranks > 1 and not isinstance(array._layout, Replicated):
                array = array._moved(UNSTATED, comm, stream)
            arrays[place] = array._taken_apart()[0] if array.ndim else array.local


def gives_array(operands: Sequence[Any]) -> bool:
    return type(operands[0]) is Array or type(operands[1]) is Array


def product_of(
    local: Any, result: Result, operands: Sequence[Any], keywords: Keywords, comm: Any, context: Context
) -> Any:
    """What a call on these operands returns, from what the dispatcher did.

    `result` may be that of a template. Then the pieces have other extents, except for shards of stated sizes.
    """
    if type(operands[OUT]) is Array:
        return operands[OUT]
    if not gives_array(operands):
        return local
    rank, ranks = context.rank, context.size
    layout = result.layouts[rank]
    shape: Shape = tuple(local.shape) if ranks == 1 or type(layout) in (Replicated, Partial) else result.shape
    if type(layout) is Sharded:
        if ranks > 1 and layout.sizes and all(layout.sizes) and all(shape):  # else there is no template
            axis = int(layout.axis)
            if _has_open_shards(keywords):
                layout = Sharded(axis, context._dispatcher.together(lambda: local.shape[axis]))
            shape = layout._shape_around(tuple(local.shape))
        if getattr(keywords.out_layout, "sizes", None) is None:
            layout = layout._simplified(shape, ranks)
    if local is None or not shape:
        local = result_piece(local, result, len(shape), operands[type(operands[0]) is not Array]._stored)
    return assembled(local, layout, shape, comm, rank, ranks)


def _has_open_shards(keywords: Keywords) -> bool:
    """Whether a plain factor has shards whose sizes only their ranks know."""
    return getattr(keywords.a_layout, "sizes", ()) is None or getattr(keywords.b_layout, "sizes", ()) is None
