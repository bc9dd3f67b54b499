"""Tables of blocks on NumPy. Blocks of one shape and strides are gathered, and multiplied as one batch."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from distgemm.backends.cpu.kernels import times_scalar
from distgemm.backends.host import Array, array_at
from distgemm.backends.protocols import Frame, Launch
from distgemm.grouped.operations import CopyBlocks, MultiplyBlocks
from distgemm.grouped.tables import Blocks, Column, bounds, changes, grouped_by, ranges, take
from distgemm.problem.precision import Precision

TEMPORARIES = 12  # times the elements of the largest product in a table, that may be alive at once
_CHUNK_ELEMENTS = 1 << 15  # so that a chunk stays in cache


class _Runs:
    """Blocks in an order in which those of a run have one shape and the same strides."""

    def __init__(self, blocks: Blocks, order: Column, firsts: Column, stops: Column) -> None:
        self._ref, self._dtype, size = blocks.buffer, blocks.buffer.type.dtype, blocks.buffer.type.size
        offsets = take(blocks.offset, order)
        self._least, self._offsets = int(offsets.min()), offsets - offsets.min()
        _, rows, columns, down, across, _ = blocks.take(order[firsts])
        self._runs = np.column_stack([firsts, stops, rows, columns, down * size, across * size])
        self._count = int(self._offsets.max()) + 1

    def select(self, run: int, frame: Frame) -> tuple[Array, Column | slice]:
        """An array, and the index of the run in it. For a long run it has a block at every element of the buffer."""
        first, stop, rows, columns, down, across = self._runs[run].tolist()
        size, is_long = self._dtype.itemsize, stop - first > 1
        start, count = (0, self._count) if is_long else (int(self._offsets[first]), 1)
        address = frame.addresses[self._ref.buffer] + (self._least + start) * size
        windows = array_at(address, (count, rows, columns), self._dtype, (size, down, across))
        return windows, self._offsets[first:stop] if is_long else slice(None)

    def load(self, run: int, frame: Frame, dtype: np.dtype[Any]) -> Array:
        windows, index = self.select(run, frame)
        values = windows[index].astype(dtype, copy=False)
        return values.conj() if self._ref.conjugated else values

    def store(self, run: int, frame: Frame, values: Array) -> None:
        windows, index = self.select(run, frame)
        windows[index] = values.conj() if self._ref.conjugated else values


def bind(operation: MultiplyBlocks | CopyBlocks, precision: Precision, small: int, blas: Callable[..., None]) -> Launch:
    """No product or block has more than `small` elements."""
    most = min(small, _CHUNK_ELEMENTS)
    return _copy(operation, most) if isinstance(operation, CopyBlocks) else _multiply(operation, precision, most, blas)


def _chunks(starts_run: Array, elements: Column, most: int) -> Array:
    """Whether each entry starts a chunk. That lies in one run, and has under `most` elements beside its last entry."""
    starts: Array = starts_run | changes(bounds(elements)[:-1] // most)
    return starts


def _copy(copy: CopyBlocks, most: int) -> Launch:
    order, starts_run = grouped_by(*copy.source[1:5], *copy.dest[3:5])
    firsts = np.flatnonzero(_chunks(starts_run, copy.dest.sizes[order], most))
    stops, dtype = np.append(firsts[1:], len(order)), copy.dest.buffer.type.dtype
    source, dest = (_Runs(blocks, order, firsts, stops) for blocks in (copy.source, copy.dest))

    def launch(frame: Frame) -> None:
        for run in range(len(firsts)):
            dest.store(run, frame, source.load(run, frame, dtype))

    return launch


def _multiply(operation: MultiplyBlocks, precision: Precision, most: int, blas: Callable[..., None]) -> Launch:
    """A chunk is consecutive products of blocks of one form. Within it, a run is those with one k."""
    a, b, dest, counts, c = products = operation.products
    form, first_terms = (*dest[1:5], *(c[3:5] if c else ())), bounds(counts)[:-1]
    blocks, _ = grouped_by(*form, take(a.columns, first_terms))
    term_edges = bounds(take(counts, blocks))
    terms = blocks if a.length == dest.length else ranges(first_terms[blocks], take(counts, blocks))
    starts_run = np.zeros(a.length, bool)
    starts_run[term_edges[:-1]] = changes(*(take(column, blocks) for column in form))
    starts_chunk = _chunks(starts_run, products.elements[terms], most)
    chunk_edges = np.append(np.flatnonzero(starts_chunk), a.length)

    by_run, starts_run = grouped_by(starts_chunk.cumsum(), *(take(x, terms) for x in (a.columns, *a[3:5], *b[3:5])))
    run_edges = np.append(np.flatnonzero(starts_run), a.length)
    left, right = (_Runs(factor, terms[by_run], run_edges[:-1], run_edges[1:]) for factor in (a, b))
    places = np.empty_like(by_run)
    places[by_run] = np.arange(a.length)

    # A block whose products go on in the next chunk is finished there.
    block_edges = np.searchsorted(term_edges, chunk_edges, "right") - 1
    results = [x and _Runs(x, blocks, block_edges[:-1], block_edges[1:]) for x in (dest, c)]
    heads = dest.take(blocks[block_edges[:-1]])
    edges = np.column_stack([chunk_edges, np.searchsorted(run_edges, chunk_edges), block_edges])
    sums_type, finish = precision.sums.dtype, precision.finish
    is_direct = not (operation.scaled or c or dest.buffer.conjugated) and dest.buffer.type is precision.sums

    def launch(frame: Frame) -> None:
        carried, (stored, addend) = None, results
        assert stored
        for chunk in range(heads.length):
            (first, first_run, first_block), (stop, stop_run, stop_block) = edges[chunk : chunk + 2].tolist()
            if is_direct and stop - first == 1 == stop_block - first_block and carried is None:
                factors = left.load(first_run, frame, sums_type), right.load(first_run, frame, sums_type)
                blas(*factors, stored.select(chunk, frame)[0])
                continue
            sums = np.empty((stop - first, heads.rows[chunk], heads.columns[chunk]), sums_type)
            for run, (low, high) in enumerate(pairwise(run_edges[first_run : stop_run + 1].tolist()), first_run):
                into = sums[low - first : high - first]
                blas(left.load(run, frame, sums_type), right.load(run, frame, sums_type), into)
            if stop_run - first_run > 1:
                sums = sums.take(places[first:stop] - first, axis=0)
            if carried is not None:
                sums[0] += carried
            starts = term_edges[first_block : stop_block + (term_edges[stop_block] < stop)]
            if len(starts) < len(sums):
                sums = np.add.reduceat(sums, np.maximum(starts - first, 0), axis=0)
            carried = sums[-1] if term_edges[stop_block] < stop else None
            if stop_block > first_block:
                values = sums[: stop_block - first_block].astype(finish.dtype, copy=False)
                values = times_scalar(values, frame.alpha, finish) if operation.scaled else values
                if addend:
                    values += times_scalar(addend.load(chunk, frame, finish.dtype), frame.beta, finish)
                stored.store(chunk, frame, values)

    return launch
