"""A contraction as a batch of matrix products, by index arithmetic that shares nothing with the compiler's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from distgemm.backends.host import Array
from distgemm.layout.indices import Shape


def index_groups(a: str, b: str, out: str) -> tuple[str, str, str, str]:
    """The indices that make up the batch, the rows, the columns and the terms of the sums."""
    batch = "".join(index for index in out if index in a and index in b)
    rows = "".join(index for index in out if index not in b)
    columns = "".join(index for index in out if index not in a)
    return batch, rows, columns, "".join(index for index in dict.fromkeys(a + b) if index not in out)


@dataclass(frozen=True)
class Unfolded:
    """An array seen with one axis for each group of indices. Slicing reads nothing; `numpy.asarray` does."""

    array: Array
    term: str  # the indices of the array's axes
    groups: Sequence[str]
    extents: Mapping[str, int]
    ranges: tuple[range, ...]  # of each group's positions, counted in row-major order

    @staticmethod
    def of(array: Array, term: str, groups: Sequence[str], extents: Mapping[str, int]) -> "Unfolded":
        ranges = tuple(range(prod(extents[index] for index in group)) for group in groups)
        return Unfolded(array, term, groups, extents, ranges)

    @property
    def shape(self) -> Shape:
        return tuple(map(len, self.ranges))

    @property
    def ndim(self) -> int:
        return len(self.ranges)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def strides(self) -> Shape:
        """The largest of each group's, which tells the groups that are slow in memory."""
        steps = dict(zip(self.term, self.array.strides))
        return tuple(max((steps.get(index, 0) for index in group), default=0) for group in self.groups)

    def __getitem__(self, key: Any) -> "Unfolded":
        """Takes slices, which may follow an ellipsis."""
        key = key if isinstance(key, tuple) else (key,)
        rest = (slice(None),) * self.ndim
        key = (*rest, *key[1:])[-self.ndim :] if key[:1] == (...,) else (*key, *rest)
        return replace(self, ranges=tuple(each[part] for each, part in zip(self.ranges, key)))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        values: dict[str, Array] = {}
        for group, positions in zip(self.groups, np.ix_(*(np.arange(r.start, r.stop, r.step) for r in self.ranges))):
            for index in reversed(group):
                positions, values[index] = np.divmod(positions, max(self.extents[index], 1))
        picked = [values[index] if extent != 1 else 0 for index, extent in zip(self.term, self.array.shape)]
        return np.broadcast_to(self.array[tuple(picked or [0])], self.shape)
