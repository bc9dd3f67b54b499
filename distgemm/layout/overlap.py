"""Whether strided views share memory."""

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
    base = 1 << 60
    first: Any = _Addresses(left, left_itemsize, base)
    second: Any = _Addresses(right, right_itemsize, base + distance)
    try:
        return bool(np.shares_memory(np.asarray(first), np.asarray(second), max_work=_EFFORT))
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(view: View) -> bool:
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
