"""Digests of a bounded part of a file's contents, which show changes that its times do not.

Records hold these digests, so another choice of bytes needs a new version of the record.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from distgemm.outofcore.files.arrays import Contiguous, FileArray

_EXCERPTS = 256
_EXCERPT_BYTES = 16 << 10


def _excerpts(start: int, end: int, count: int) -> Iterator[tuple[int, int]]:
    """Places and lengths: all of a short range, or else its ends and an excerpt of each of equal sections."""
    if end - start <= count * _EXCERPT_BYTES:
        yield start, max(end - start, 0)
        return
    section = (end - start) // count
    yield start, _EXCERPT_BYTES
    for number in range(count):
        # Evenly spaced excerpts could all fall into the same columns.
        shift = int.from_bytes(hashlib.sha256(bytes([number])).digest()[:8]) % (section - _EXCERPT_BYTES + 1)
        yield start + number * section + shift, _EXCERPT_BYTES
    yield end - _EXCERPT_BYTES, _EXCERPT_BYTES


def _sample(ranges: Iterable[tuple[Path, int, int]], count: int = _EXCERPTS) -> str:
    digest = hashlib.sha256()
    for path, start, end in ranges:
        with path.open("rb", buffering=0) as file:
            for place, length in _excerpts(start, end, count):
                digest.update(os.pread(file.fileno(), length, place))
    return digest.hexdigest()[:32]


def array_sample(array: FileArray) -> str:
    """The digest of an array. A contiguous one's ignores its place, and tells it from others in its file."""
    if isinstance(array, Contiguous):
        return _sample([(array.path, array.offset, array.end)])
    return _sample([(path, 0, path.stat().st_size) for path in array.paths], max(_EXCERPTS // len(array.paths), 1))


def surroundings_sample(array: Contiguous) -> str:
    """The digest of all that the file holds but the array's elements: headers, and other arrays."""
    return _sample([(array.path, 0, array.offset), (array.path, array.end, array.path.stat().st_size)])
