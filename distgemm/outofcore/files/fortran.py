"""The records of Fortran's sequential unformatted files: each has its length in a mark before and after it."""

import os
import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from distgemm.layout.indices import Shape
from distgemm.layout.view import blocks
from distgemm.outofcore.files.arrays import BLOCK_ELEMENTS, Array, Block, Contiguous, Encoded, FileArray, reading

_MARKS = tuple(map(struct.Struct, ("<i", ">i", "<q", ">q")))
_RUNS_SHOWN = 6


@dataclass(frozen=True)
class Records:
    """A file's records. A long one is cut into subrecords, and all but the last of those have a negative mark."""

    path: Path
    mark: struct.Struct
    starts: Array  # of each subrecord's contents in the file
    sums: Array  # the bytes of contents before each subrecord, and after the last
    firsts: Array  # each record's first subrecord, and then the number of subrecords

    @property
    def is_big_endian(self) -> bool:
        return self.mark.format[0] == ">"

    @property
    def longest(self) -> int:
        return int(np.diff(self.sums[self.firsts]).max())

    def offset(self, record: int) -> int:
        """Where a record begins, with its mark."""
        return int(self.starts[self.firsts[record]]) - self.mark.size

    def end(self, records: range) -> int:
        """Where the last mark of these records ends."""
        last = self.firsts[records.stop] - 1
        return int(self.starts[last] + self.sums[last + 1] - self.sums[last]) + self.mark.size

    def has_mark_in(self, first: int, end: int) -> bool:
        """Whether these bytes of the file are anything but the contents of one subrecord."""
        index = int(np.searchsorted(self.starts, first, "right")) - 1
        return index < 0 or bool(end > self.starts[index] + self.sums[index + 1] - self.sums[index])

    def _runs(self) -> Iterator[tuple[int, int, int]]:
        """The first, the count and the length of consecutive records that are equally long."""
        first = 0
        for length, run in groupby(np.diff(self.sums[self.firsts]).tolist()):
            count = sum(1 for _ in run)
            yield first, count, length
            first += count

    def holding(self, nbytes: int) -> list[range]:
        """The records that could be an array of this size: one, or several of one length, or all."""
        found: list[range] = []
        for first, count, length in self._runs():
            if nbytes % length == 0 and count % (step := nbytes // length) == 0:
                found += (range(start, start + step) for start in range(first, first + count, step))
        return found or [range(len(self.firsts) - 1)] * int(self.sums[-1] == nbytes)

    def at(self, offset: int, nbytes: int) -> range | None:
        """The records that hold exactly this many bytes, from the one whose mark or contents are at this offset."""
        first = int(np.searchsorted(self.starts[self.firsts[:-1]], offset))
        sums = self.sums[self.firsts]
        stop = int(np.searchsorted(sums, sums[first] + nbytes))
        is_exact = stop < len(sums) and sums[stop] == sums[first] + nbytes
        return range(first, stop) if is_exact and offset - self.offset(first) in (0, self.mark.size) else None

    def __str__(self) -> str:
        runs = [f"{count} of {length} bytes at offset {self.offset(first)}" for first, count, length in self._runs()]
        return ", ".join(runs[:_RUNS_SHOWN]) + ", and more" * (len(runs) > _RUNS_SHOWN)

    def array(self, records: range, shape: Shape, dtype: np.dtype[Any], is_fortran: bool) -> FileArray:
        """The array that these records hold."""
        first, step = int(self.firsts[records.start]), -1 if is_fortran else 1
        if self.firsts[records.stop] == first + 1:
            return Contiguous(self.path, shape, dtype, int(self.starts[first]), is_fortran)

        def decode(rank: int, ranks: int) -> Iterator[Block]:
            begin = int(self.sums[first])
            with reading(self.path, "whole"), self.path.open("rb") as file:
                for number, (starts, extents) in enumerate(blocks(shape[::step], BLOCK_ELEMENTS)):
                    end = begin + prod(extents) * dtype.itemsize
                    if number % ranks == rank:
                        values = np.frombuffer(self._read(file.fileno(), begin, end), dtype).reshape(extents)
                        yield starts[::step], values.T if is_fortran else values
                    begin = end

        return Encoded((self.path,), shape, dtype, is_fortran, decode)

    def _read(self, descriptor: int, begin: int, end: int) -> bytes:
        """These bytes of the contents. A subrecord may end in the middle of an element."""
        pieces = []
        for index in range(np.searchsorted(self.sums, begin, "right") - 1, np.searchsorted(self.sums, end)):
            low, high = max(begin, self.sums[index]), min(end, self.sums[index + 1])
            pieces.append(os.pread(descriptor, high - low, self.starts[index] + low - self.sums[index]))
        return b"".join(pieces)


def _walk(path: Path, mark: struct.Struct, size: int, nbytes: int) -> Records | None:
    starts, sums, firsts = array("q"), array("q", [0]), array("q", [0])
    place, may_be_empty = 0, False  # or else any run of zeros would pass for records
    with path.open("rb") as file:
        while place + 2 * mark.size <= size:
            (signed,) = mark.unpack(file.read(mark.size))
            length, start = abs(signed), place + mark.size
            end = start + length + mark.size
            if end > size or not (length or may_be_empty):
                break
            file.seek(start + length)
            if abs(mark.unpack(file.read(mark.size))[0]) != length:
                break
            if length:
                starts.append(start)
                sums.append(sums[-1] + length)
            if signed > 0:
                firsts.append(len(starts))
            place, may_be_empty = end, length > 0
    if len(firsts) < 2 or (place != size and nbytes not in (sums[first] for first in firsts)):
        return None
    return Records(path, mark, np.array(starts), np.array(sums), np.array(firsts))


def records_of(path: Path, size: int, nbytes: int) -> Records | None:
    """None unless matching marks lead to the file's last byte, or enclose the array's `nbytes` at its start."""
    return next(filter(None, (_walk(path, mark, size, nbytes) for mark in _MARKS)), None)
