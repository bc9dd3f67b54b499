"""The labelled axes of a product, in the groups batch, m, n and k."""

from collections.abc import Sequence
from enum import StrEnum, auto
from functools import cache
from math import prod


class Group(StrEnum):
    BATCH = auto()  # in both factors and the result
    M = auto()  # in A and the result
    N = auto()  # in B and the result
    K = auto()  # summed over


class Axes:
    """Names the axes of a product's index space. A group may have several.

    The result's axes come first, and end with the rows and the columns of a local product's matrices. Any further
    axis of m or n stands before those, where a local product treats it as a batch axis that one factor shares.
    The summed axes come last.
    """

    def __init__(self, labels: Sequence[str], groups: Sequence[Group]) -> None:
        self.labels, self.groups = tuple(labels), tuple(groups)
        first_summed = self.groups.index(Group.K)
        self.outer = slice(first_summed - 2)  # the batch axes of a local product
        self.m, self.n, self.k = first_summed - 2, first_summed - 1, len(self.groups) - 1
        self.outputs, self.summed = slice(first_summed), slice(first_summed, None)
        self.members = {group: [axis for axis, each in enumerate(groups) if each is group] for group in Group}
        assert self.groups[self.m : first_summed] == (Group.M, Group.N) and set(self.groups[self.summed]) == {Group.K}

    def __len__(self) -> int:
        return len(self.groups)

    @property
    def matrix_axes(self) -> tuple[int, int, int]:
        """The axes that kernels tile."""
        return self.m, self.n, self.k

    def by_group(self, counts: Sequence[int]) -> tuple[int, ...]:
        """From one count for each axis, their products for batch, m, n and k."""
        return tuple(prod(counts[axis] for axis in members) for members in self.members.values())

    def named(self, counts: Sequence[int]) -> dict[str, int]:
        return {group.value: count for group, count in zip(Group, self.by_group(counts))}


@cache
def matmul_axes(batch_axes: int) -> Axes:
    groups = [Group.BATCH] * batch_axes + [Group.M, Group.N, Group.K]
    return Axes([group.value for group in groups], groups)


def axis_names(rows: str, columns: str, ndim: int, transposed: bool, batched: bool) -> dict[str, int]:
    """The axis numbers that the groups' names stand for in an array as passed."""
    first, second = (columns, rows) if transposed else (rows, columns)
    return {**({"batch": 0} if batched else {}), first: ndim - 2, second: ndim - 1}
