"""A copy between two picked sets of positions, as a few strided copies."""

from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distgemm.layout.indices import IndexSet, Region, whole
from distgemm.layout.view import View

_MOST_PIECES = 36
_LONGEST_PATTERN = 6


class _Run(NamedTuple):
    """`repeats` stretches of `length` positions. Each pair is for the source, then the destination."""

    starts: tuple[int, int]
    length: int
    periods: tuple[int, int] = (0, 0)
    repeats: int = 1


def _stretches(source: IndexSet, dest: IndexSet) -> NDArray[np.int64]:
    """Rows of (source start, destination start, length) that are consecutive on both sides."""
    sides = []
    for indices in (source, dest):
        starts = np.array(indices.edges[::2], np.int64)
        lengths = np.array(indices.edges[1::2], np.int64) - starts
        sides.append((starts, np.cumsum(lengths) - lengths))
    cuts = np.union1d(sides[0][1], sides[1][1])
    columns = []
    for starts, before in sides:
        interval = np.searchsorted(before, cuts, "right") - 1
        columns.append(starts[interval] + cuts - before[interval])
    return np.column_stack([*columns, np.diff(cuts, append=source.size)])


def _runs(source: IndexSet, dest: IndexSet) -> list[_Run] | None:
    """Block-cyclic sets repeat a short pattern, but for a cut block at either end."""
    if source.is_interval and dest.is_interval:
        return [_Run((source.first, dest.first), source.size)]
    rows = _stretches(source, dest)
    for pattern, head, tail in product(range(1, _LONGEST_PATTERN + 1), (0, 1), (0, 1)):
        body = rows[head : len(rows) - tail]
        shifts = body[pattern:] - body[:-pattern]
        if len(shifts) and ((shifts != shifts[0]).any() or shifts[0, 2]):
            continue
        periods = (int(shifts[0, 0]), int(shifts[0, 1])) if len(shifts) else (0, 0)
        ends = [*rows[:head].tolist(), *rows[len(rows) - tail :].tolist()]
        return [_Run((i, j), n) for i, j, n in ends] + [
            _Run((i, j), n, periods, len(body[phase::pattern]))
            for phase, (i, j, n) in enumerate(body[:pattern].tolist())
        ]
    return None


def strided_pieces(
    source: View, source_indices: Region | None, dest: View, dest_indices: Region | None
) -> list[tuple[View, View]] | None:
    """Pairs of views that together make the copy, or None if it would take too many."""
    if source_indices is None and dest_indices is None:
        return [(source, dest)]
    pairs = zip(source_indices or whole(source.shape), dest_indices or whole(dest.shape))
    axes = [runs for pair in pairs if (runs := _runs(*pair))]
    if len(axes) < len(source.shape) or prod(map(len, axes)) > _MOST_PIECES:
        return None

    def piece(view: View, side: int, runs: tuple[_Run, ...]) -> View:
        shape = [extent for run in runs for extent in (run.repeats, run.length)]
        strides = [step for run, stride in zip(runs, view.strides) for step in (run.periods[side] * stride, stride)]
        return View(view.window([run.starts[side] for run in runs], ()).offset, tuple(shape), tuple(strides))

    return [(piece(source, 0, runs), piece(dest, 1, runs)) for runs in product(*axes)]
