"""Whether strided views share memory."""

from functools import lru_cache
from typing import Any

import numpy as np

from distgemm.layout.view import View

_EFFORT: Any = 1_000_000  # candidate solutions that NumPy's exact search may try


class _Addresses:
    """Lets NumPy reason about a view's addresses. No element is ever read."""

    def __init__(self, view: View, itemsize: int, base: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (base + view.offset * itemsize, True),
            "shape": view.shape,
            "strides": tuple(stride * itemsize for stride in view.strides),
            "typestr": f"|V{itemsize}",
        }


def share_memory(left: View, left_itemsize: int, right: View, right_itemsize: int, distance: int) -> bool:
    """Whether two views meet, if the right one's buffer starts `distance` bytes later. True when in doubt."""
    if left_itemsize == right_itemsize and not distance % left_itemsize:
        meet = _blocks_meet(left, right, distance // left_itemsize)
        if meet is not None:
            return meet
    return _search(left, left_itemsize, right, right_itemsize, distance)


def _blocks_meet(left: View, right: View, distance: int) -> bool | None:
    """The answer for two blocks of one matrix, as in a factorisation. None for any other views."""
    first, second = _as_block(left), _as_block(right)
    if first is None or second is None or (first[2] != second[2] and first[2] and second[2]):
        return None
    (lines, run, ld), (other_lines, other_run, other_ld) = first, second
    ld = ld or other_ld or max(run, other_run)
    if max(run, other_run) > ld:
        return None
    # The right block starts this many lines and elements after the left one. Its lines may reach into the next.
    line, start = divmod(right.offset + distance - left.offset, ld)
    return (start < run and -other_lines < line < lines) or (start + other_run > ld and -other_lines < line + 1 < lines)


def _as_block(view: View) -> tuple[int, int, int] | None:
    """The number of contiguous lines, their length, and their stride, which is 0 for a single one."""
    lines, run, ld = 1, 1, 0
    for extent, stride in zip(view.shape, view.strides):
        if extent == 1:
            continue
        if stride == 1 and run == 1 and extent:
            run = extent
        elif stride > 1 and not ld and extent:
            lines, ld = extent, stride
        else:
            return None
    return lines, run, ld


@lru_cache(maxsize=256)
def _search(left: View, left_itemsize: int, right: View, right_itemsize: int, distance: int) -> bool:
    base = 1 << 60
    first: Any = _Addresses(left, left_itemsize, base)
    second: Any = _Addresses(right, right_itemsize, base + distance)
    try:
        return bool(np.shares_memory(np.asarray(first), np.asarray(second), max_work=_EFFORT))
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(view: View) -> bool:
    if (block := _as_block(view)) is not None:
        return 0 < block[2] < block[1]
    axes = sorted((abs(stride), extent) for extent, stride in zip(view.shape, view.strides) if extent > 1)
    if not view.size:
        return False
    # Two equal offsets first differ along some axis, and can be shifted so that one has index 0 there.
    reach = 0
    for number, (stride, extent) in enumerate(axes):
        if stride <= reach:
            inner = View(0, tuple(n for _, n in axes[:number]), tuple(s for s, _ in axes[:number]))
            later = View(stride, (*inner.shape, extent - 1), (*inner.strides, stride))
            if share_memory(inner, 1, later, 1, 0):
                return True
        reach += stride * (extent - 1)
    return False
