"""Whether any of many blocks share an element, found by sorting."""

import numpy as np

from distgemm.grouped.tables import Blocks, Column, bounds, changes, ranges, take


def overlapping_pair(blocks: Blocks, numbers: Column) -> list[int]:
    """The numbers of two blocks that meet, or none. No block is empty, or overlaps itself.

    Blocks side by side in one matrix interleave without meeting, so it is their contiguous lines that are compared.
    """
    low, high = blocks.spans
    if (low[1:] >= high[:-1]).all():
        return []
    # A stride along an extent of 1 says nothing, and the shorter of the others runs along the lines.
    down, across = abs(blocks.row_stride), abs(blocks.column_stride)
    by_rows = np.where((blocks.rows > 1) & (blocks.columns > 1), across <= down, (across == 1) | (blocks.rows == 1))
    lines, run = np.where(by_rows, blocks.rows, blocks.columns), np.where(by_rows, blocks.columns, blocks.rows)
    ld, step = np.where(by_rows, down, across), np.where(by_rows, across, down)
    # Where a line has gaps, each of its elements starts a block of its own.
    parts = np.where(step == 1, 1, run)
    owners = np.repeat(np.arange(len(low)), parts)
    low = low.take(owners) + ranges(np.zeros_like(parts), parts) * step.take(owners)
    order = np.argsort(low, kind="stable")
    low, owners = low.take(order), owners.take(order)
    lines, run, ld = (column.take(owners) for column in (lines, run // parts, ld))

    index, starts = _lines_to_compare(low, lines, run, np.maximum(ld, run))
    stops = starts + take(run, index)
    later_starts = np.sort(starts)[1:]
    shared = later_starts[later_starts < np.sort(stops)[:-1]]
    if not len(shared):
        return []
    meeting: list[int] = np.sort(numbers[owners[index[(starts <= shared[0]) & (shared[0] < stops)]]])[:2].tolist()
    return meeting


def _lines_to_compare(low: Column, lines: Column, run: Column, ld: Column) -> tuple[Column, Column]:
    """The block and the start of enough lines to show any overlap. The blocks are sorted by `low`.

    Blocks whose spans are connected form a cluster. Two blocks with one `ld` meet only if the first line of one meets
    the other. So where a cluster is part of one matrix, only the rows in which a block starts are needed.
    """
    reach = np.maximum.accumulate(low + (lines - 1) * ld + run)
    opens = np.append(True, low[1:] >= reach[:-1])
    cluster, firsts = np.cumsum(opens) - 1, np.flatnonzero(opens)
    is_mixed = np.logical_or.reduceat(changes(ld) & ~opens, firsts).take(cluster)
    row, column = np.divmod(low - low.take(firsts).take(cluster), ld)
    row += bounds(np.maximum.reduceat(row + lines, firsts)).take(cluster)
    needed = np.unique(row)
    if (column + run > ld).any():  # a line that runs on into the next row
        needed = np.unique(np.concatenate([needed - 1, needed, needed + 1]))
    first = np.searchsorted(needed, row)
    counts = np.where(is_mixed, lines, np.searchsorted(needed, row + lines) - first)
    index, line = np.repeat(np.arange(len(low)), counts), ranges(np.zeros_like(counts), counts)
    if not is_mixed.all():
        needed_line = needed.take(first.take(index) + line, mode="clip") - row.take(index)
        line = np.where(is_mixed.take(index), line, needed_line)
    return index, low.take(index) + line * ld.take(index)
