"""Strided views into one buffer."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from operator import mul
from typing import NamedTuple

from distgemm.layout.indices import Shape

Order = tuple[int, ...]  # axis numbers, from the slowest in memory to the fastest


class View(NamedTuple):
    """Offset and strides count elements."""

    offset: int
    shape: Shape
    strides: Shape

    @staticmethod
    def dense(shape: Shape, order: Order | None = None, offset: int = 0) -> "View":
        strides, stride = [0] * len(shape), 1
        for axis in reversed(order or range(len(shape))):
            strides[axis] = stride
            stride *= shape[axis]
        return View(offset, shape, tuple(strides))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def span(self) -> tuple[int, int]:
        """The lowest offset that the view touches, and one past the highest."""
        offset, shape, strides = self
        low = high = offset
        for extent, stride in zip(shape, strides):
            if not extent:
                return offset, offset
            if stride > 0:
                high += (extent - 1) * stride
            else:
                low += (extent - 1) * stride
        return low, high + 1

    @property
    def order(self) -> Order:
        """The axes by falling stride. An axis whose stride says nothing keeps its row-major place."""
        _, shape, strides = self
        telling = [axis for axis, extent in enumerate(shape) if extent > 1 and strides[axis]]
        order = list(range(len(shape)))
        for place, axis in zip(telling, sorted(telling, key=lambda axis: -abs(strides[axis]))):
            order[place] = axis
        return tuple(order)

    def is_dense(self, order: Order) -> bool:
        expected = View.dense(self.shape, order).strides
        return all(n == 1 or have == want for n, have, want in zip(self.shape, self.strides, expected))

    def permute(self, axes: Sequence[int]) -> "View":
        offset, shape, strides = self
        return View(offset, tuple([shape[i] for i in axes]), tuple([strides[i] for i in axes]))

    def window(self, starts: Sequence[int], shape: Shape) -> "View":
        return View(self.offset + sum(map(mul, starts, self.strides)), shape, self.strides)

    def broadcast(self, shape: Shape) -> "View":
        """The view repeated along its axes of extent 1 and along new leading axes."""
        kept = tuple(0 if extent == 1 else stride for extent, stride in zip(self.shape, self.strides))
        return View(self.offset, shape, (0,) * (len(shape) - len(kept)) + kept)

    def distinct(self) -> "View":
        """The view with every repeating axis cut to extent 1."""
        shape = tuple(n if stride else min(n, 1) for n, stride in zip(self.shape, self.strides))
        return View(self.offset, shape, self.strides)

    def offsets(self) -> Iterator[int]:
        """The offset of every element, in row-major order."""
        for index in product(*map(range, self.shape)):
            yield self.window(index, ()).offset


def merge_axes(views: Sequence[View]) -> list[View]:
    """Views of one shape, with as few axes as possible but at least one, in the first's memory order."""
    extents, by_axis = views[0].shape, list(zip(*[view.strides for view in views]))
    shape: list[int] = []
    kept: list[Shape] = []  # for each axis of `shape`, the views' strides
    for axis in views[0].order:
        extent, strides = extents[axis], by_axis[axis]
        if extent == 1:
            continue
        if kept and kept[-1] == tuple([extent * stride for stride in strides]):
            shape[-1] *= extent
            kept[-1] = strides
        else:
            shape.append(extent)
            kept.append(strides)
    if not shape:
        return [View(view.offset, (1,), (0,)) for view in views]
    merged = tuple(shape)
    return [View(view.offset, merged, strides) for view, strides in zip(views, zip(*kept))]


def blocks(shape: Shape, most: int, order: Order | None = None) -> Iterator[tuple[Shape, Shape]]:
    """Starts and shapes of boxes of at most `most` elements, each one run of an array in this order, or row-major."""
    block, room = [1] * len(shape), max(most, 1)
    for axis in reversed(order or range(len(shape))):
        block[axis] = max(1, min(shape[axis], room))
        room = room // block[axis] if block[axis] == shape[axis] else 1
    return boxes(shape, tuple(block))


def boxes(shape: Shape, box: Shape) -> Iterator[tuple[Shape, Shape]]:
    """Starts and shapes of the boxes that tile `shape`, in row-major order."""
    for starts in product(*(range(0, extent, step) for extent, step in zip(shape, box))):
        yield starts, tuple(min(step, extent - start) for step, extent, start in zip(box, shape, starts))
