"""How a job cuts a result into parts. Each part is one library call, and has all of k."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from distgemm.layout.indices import Shape
from distgemm.layout.view import blocks, boxes
from distgemm.outofcore.files.arrays import Window, run_length
from distgemm.quantities import ceil_div

_FEWEST_ELEMENTS = 1 << 14  # memory never forces a part below this
_SMALL_BYTES = 8 << 20  # a rank's shard of a part that is not worth cutting
_SHORT_SECONDS = 5  # nor is a part that takes less, for progress or for a stop
_TOLERATED = 1.05  # the time with small parts, over that with the largest that fit


class Footprint(NamedTuple):
    """How an array in a file follows the result's axes."""

    shape: Shape
    axes: tuple[int | None, ...]  # for each of its own, the result's; None where every part needs all of it
    itemsize: int
    is_fortran: bool

    def window(self, part: Window) -> Window:
        ranges = [(0, n) if axis is None else (part[0][axis], part[1][axis]) for axis, n in zip(self.axes, self.shape)]
        return tuple(start for start, _ in ranges), tuple(extent for _, extent in ranges)

    def window_shape(self, part: Shape) -> Shape:
        return self.window((part, part))[1]


def axes_followed(role: str, own: Shape, result: Shape, transposed: bool) -> tuple[int | None, ...]:
    m, n = len(result) - 2, len(result) - 1
    axes: list[int | None] = list(range(len(result) - len(own), len(result)))
    if role in ("a", "b"):
        axes[-2:] = ([m, None] if role == "a" else [None, n])[:: -1 if transposed else 1]
    elif role == "a_scale":
        axes = [m, None][: len(own)]
    elif role == "b_scale":
        axes = [None, n][2 - len(own) :]
    return tuple(axis if axis is not None and extent == result[axis] else None for axis, extent in zip(axes, own))


def indices_followed(term: str, own: Shape, output: str, result: Shape) -> tuple[int | None, ...]:
    """`axes_followed` for an array of a contraction. One without axes has one of extent 1."""
    axes = [output.index(index) if index in output else None for index in term] or [None]
    return tuple(axis if axis is not None and extent == result[axis] else None for axis, extent in zip(axes, own))


class JobRates(NamedTuple):
    """The modelled speeds of a whole job."""

    product_seconds: float
    bandwidth: float  # at which all ranks together get at the files
    run_bytes: int  # beginning a run in a file costs as much as moving this many bytes of it


def economic_part(
    result: Shape, files: Sequence[Footprint], rates: JobRates, held: Callable[[Shape], int], room: int
) -> Shape:
    """The part whose `held` bytes fit `room`, and smaller still as long as reading inputs again costs next to nothing.

    Small parts keep memory low, and little is lost with one. Extents are whole or powers of two.
    """

    def counts(part: Shape) -> list[int]:
        return [ceil_div(extent, step) for extent, step in zip(result, part)]

    def traffic(file: Footprint, part: Shape) -> float:
        passes = prod(count for axis, count in enumerate(counts(part)) if axis not in file.axes)
        run = max(run_length(file.shape, file.window_shape(part), file.is_fortran), 1)
        return passes * prod(file.shape) * (file.itemsize + rates.run_bytes / run)

    def seconds(part: Shape) -> float:
        return rates.product_seconds + sum(traffic(file, part) for file in files) / rates.bandwidth

    def halved(part: Shape) -> Shape:
        def cost(smaller: Shape) -> float:
            return (seconds(smaller) - seconds(part)) / (1 - prod(smaller) / prod(part))

        halves = ((*part[:i], 1 << (n - 1).bit_length() - 1, *part[i + 1 :]) for i, n in enumerate(part) if n > 1)
        return min(halves, key=cost)

    part = result
    while prod(part) > _FEWEST_ELEMENTS and held(part) > room:
        part = halved(part)
    tolerated = _TOLERATED * seconds(part)
    while prod(part) > 1 and (held(part) > _SMALL_BYTES or seconds(part) > _SHORT_SECONDS * prod(counts(part))):
        if seconds(smaller := halved(part)) > tolerated:
            break
        part = smaller
    return part


def reproducible_part(result: Shape, k: int) -> Shape:
    """The part under --reproducible. It must never change, and follows the extents alone: the bits depend on it.

    A side of about 2k keeps the inputs that a part reads no larger than the part.
    """
    side = min(max(1 << (2 * k - 1).bit_length(), 2048), 32768)
    *batch, m, n = result
    rows = min(m, side * side // min(n, side))
    columns = min(n, side * side // rows)
    return *next(blocks(tuple(batch), side * side // (rows * columns)))[1], rows, columns


def reproducible_contraction_part(result: Shape) -> Shape:
    """`reproducible_part` for a contraction. It must never change either."""
    part = list(result)
    while prod(part) > 1 << 26:
        part[part.index(max(part))] = ceil_div(max(part), 2)
    return tuple(part)


def parts_of(unfinished: Sequence[Window], part: Shape) -> Iterator[tuple[Window, list[Window]]]:
    """Each part in turn, and what is unfinished after it."""
    for number, (origin, extents) in enumerate(unfinished):
        for starts, shape in boxes(extents, part):
            first, rest = tuple(map(sum, zip(origin, starts))), []
            for axis in reversed(range(len(shape))):
                if beyond := extents[axis] - starts[axis] - shape[axis]:
                    corner = *first[:axis], first[axis] + shape[axis], *origin[axis + 1 :]
                    rest.append((corner, (*shape[:axis], beyond, *extents[axis + 1 :])))
            yield (first, shape), [*rest, *unfinished[number + 1 :]]


def elements_in(unfinished: Sequence[Window]) -> int:
    return sum(prod(extents) for _, extents in unfinished)
