"""Tables of blocks and of products. Nothing here loops over their entries."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distgemm.layout.view import View
from distgemm.problem.refs import Ref

Column = NDArray[np.int64]
Index = Column | slice


def constant(value: int, count: int) -> Column:
    """A column that takes no memory."""
    return np.ndarray(count, np.int64, np.array(value, np.int64), strides=(0,))


def _is_constant(column: Column) -> bool:
    return column.strides == (0,) and len(column) > 0


def take(column: Column, index: Index) -> Column:
    return constant(column[0], len(index)) if _is_constant(column) and not isinstance(index, slice) else column[index]


def bounds(lengths: Column) -> Column:
    """Where each of these consecutive runs starts, and where the last one ends."""
    sums = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=sums[1:])
    return sums


def ranges(starts: Column, lengths: Column) -> Column:
    """The members of each range in turn."""
    places = bounds(lengths)
    return np.repeat(starts - places[:-1], lengths) + np.arange(places[-1])


def changes(*columns: Column) -> NDArray[np.bool_]:
    """Whether each entry differs from the one before it in any column. The first does."""
    differs = np.zeros(len(columns[0]), bool)
    differs[:1] = True
    for column in columns:
        if not _is_constant(column):
            differs[1:] |= column[1:] != column[:-1]
    return differs


def grouped_by(*columns: Column) -> tuple[Column, NDArray[np.bool_]]:
    """The stable order that sorts by these columns, and whether each entry in that order starts a run of equal ones."""
    count = len(columns[0])
    varying = [(column, int(column.min()), int(column.max())) for column in columns if count and column.strides != (0,)]
    bits = count.bit_length()
    if bits + sum((most - least).bit_length() for _, least, most in varying) > 63:
        order = np.lexsort(columns[::-1])
        return order, changes(*(take(column, order) for column in columns))
    # Sorting one word that ends in the entry's number is ten times faster.
    keys = np.zeros(count, np.int64)
    for column, least, most in varying:
        keys <<= (most - least).bit_length()
        keys |= column - least
    keys = np.sort(keys << bits | np.arange(count))
    return keys & (1 << bits) - 1, changes(keys >> bits)


class Blocks(NamedTuple):
    """Strided matrices in one buffer. Offsets and strides count elements, and may be negative."""

    offset: Column
    rows: Column
    columns: Column
    row_stride: Column
    column_stride: Column
    buffer: Ref  # for its name, type and conjugation

    @staticmethod
    def packed(rows: Column, columns: Column, buffer: Ref) -> "Blocks":
        """Row-major matrices, one after another from the ref's offset."""
        offset = bounds(rows * columns)[:-1] + buffer.view.offset
        return Blocks(offset, rows, columns, columns, constant(1, len(rows)), buffer)

    @staticmethod
    def stacked(matrix: Ref, firsts: Column, rows: Column) -> "Blocks":
        """Runs of one matrix's rows."""
        offset, (_, width), strides = matrix.view
        columns, down, across = (constant(value, len(rows)) for value in (width, *strides))
        return Blocks(offset + firsts * down, rows, columns, down, across, matrix)

    @staticmethod
    def batch(ref: Ref) -> "Blocks":
        """The matrices of an array with three axes."""
        offset, (count, *shape), (step, *strides) = ref.view
        rows, columns, down, across = (constant(value, count) for value in (*shape, *strides))
        return Blocks(offset + step * np.arange(count), rows, columns, down, across, ref)

    @property
    def length(self) -> int:
        return len(self.offset)

    @property
    def sizes(self) -> Column:
        return self.rows * self.columns

    @property
    def spans(self) -> tuple[Column, Column]:
        """Of blocks that are not empty: the lowest offset that each touches, and one past the highest."""
        down, across = (self.rows - 1) * self.row_stride, (self.columns - 1) * self.column_stride
        low = self.offset + np.minimum(down, 0) + np.minimum(across, 0)
        return low, low + abs(down) + abs(across) + 1

    def spans_beyond(self, count: int) -> NDArray[np.bool_] | bool:
        """Whether each block would span more than `count` elements with one more row and column."""
        sides = (self.rows, self.row_stride), (self.columns, self.column_stride)
        if sum(int(extent.max()) * max(int(stride.max()), -int(stride.min())) for extent, stride in sides) <= count:
            return False
        return np.asarray(sum(extent * abs(stride) for extent, stride in sides) > count)

    @property
    def transposed(self) -> "Blocks":
        return Blocks(self.offset, self.columns, self.rows, self.column_stride, self.row_stride, self.buffer)

    def take(self, index: Index) -> "Blocks":
        offset, rows, columns, down, across = (take(column, index) for column in self[:5])
        return Blocks(offset, rows, columns, down, across, self.buffer)

    def with_rows(self, first: Column, count: Column) -> "Blocks":
        return self._replace(offset=self.offset + first * self.row_stride, rows=count)

    def matrix(self, number: int) -> Ref:
        """One block, as a batch of one."""
        offset, rows, columns, down, across = (int(column[number]) for column in self[:5])
        return self.buffer.seen_as(View(offset, (1, rows, columns), (0, down * (rows > 1), across * (columns > 1))))


class Products(NamedTuple):
    """Block i of `dest` gets the sum of the next `counts[i]` products of a block of A and a block of B.

    Those of `dest` are disjoint and not empty, and each has a product, whose k may be 0.
    """

    a: Blocks
    b: Blocks
    dest: Blocks
    counts: Column
    c: Blocks | None = None  # what beta scales, for each block of `dest`

    @staticmethod
    def of(a: Blocks, b: Blocks, dest: Blocks, leaders: Column | None = None) -> "Products":
        """From one entry a product. `leaders` has, for each, the first product with the same block of `dest`."""
        if leaders is None and dest.sizes.all():
            return Products(a, b, dest, constant(1, dest.length))
        kept = np.flatnonzero(dest.sizes)
        order, is_first = grouped_by(kept if leaders is None else leaders[kept])
        order, counts = kept[order], np.diff(np.flatnonzero(is_first), append=len(kept))
        return Products(a.take(order), b.take(order), dest.take(order[is_first]), counts)

    @property
    def transposed(self) -> "Products":
        c = self.c and self.c.transposed
        return Products(self.b.transposed, self.a.transposed, self.dest.transposed, self.counts, c)

    @property
    def elements(self) -> Column:
        """Of each product's three matrices."""
        return self.a.sizes + self.b.sizes + self.a.rows * self.b.columns

    def take(self, blocks: Column) -> "Products":
        counts = take(self.counts, blocks)
        terms = ranges(bounds(self.counts)[blocks], counts)
        c = self.c and self.c.take(blocks)
        return Products(self.a.take(terms), self.b.take(terms), self.dest.take(blocks), counts, c)

    def without_terms(self) -> "Products":
        """With one product of k = 0 for each block, which reads neither A nor B."""
        zero, (_, rows, columns, *_) = constant(0, self.dest.length), self.dest
        a, b = (
            Blocks(zero, rows, zero, zero, zero, self.a.buffer),
            Blocks(zero, zero, columns, zero, zero, self.b.buffer),
        )
        return self._replace(a=a, b=b, counts=constant(1, self.dest.length))


class Rows:
    """The rows of all blocks of a result, numbered through."""

    def __init__(self, products: Products) -> None:
        self.products, self.edges, self._terms = products, bounds(products.dest.rows), bounds(products.counts)
        self.count = int(self.edges[-1])

    def _cut(self, first: int, stop: int) -> tuple[slice, Column, Column]:
        low = int(np.searchsorted(self.edges, first, "right")) - 1
        high = int(np.searchsorted(self.edges, stop)) if stop > first else low
        edges = self.edges[low : high + 1]
        return slice(low, high), np.maximum(first - edges[:-1], 0), np.diff(edges.clip(first, stop))

    def dest(self, first: int, stop: int) -> Blocks:
        blocks, skipped, rows = self._cut(first, stop)
        return self.products.dest.take(blocks).with_rows(skipped, rows)

    def between(self, first: int, stop: int) -> Products:
        """The products that make these rows."""
        (blocks, skipped, rows), (a, b, dest, counts, c) = self._cut(first, stop), self.products
        terms, counts = slice(self._terms[blocks.start], self._terms[blocks.stop]), counts[blocks]
        a = a.take(terms).with_rows(np.repeat(skipped, counts), np.repeat(rows, counts))
        c = c and c.take(blocks).with_rows(skipped, rows)
        return Products(a, b.take(terms), dest.take(blocks).with_rows(skipped, rows), counts, c)
