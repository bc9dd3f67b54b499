"""NumPy's subscripts for einsum, and the extents that they give their indices."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from distgemm.errors import ArgumentError
from distgemm.layout.indices import Shape

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
_FIRST_UNNAMED = ord("α")  # the axes of an ellipsis get letters that no caller can use


class Subscripts(NamedTuple):
    """A letter for every axis of the operands and of the result."""

    inputs: tuple[str, ...]
    output: str
    text: str  # as the caller wrote them, less spaces


class Contraction(NamedTuple):
    """One product of an einsum: a letter for every axis of A, B and D."""

    a: str
    b: str | None  # None if A is alone, and B is the number 1
    out: str
    text: str  # the whole einsum, and which of its products this is


def check_text(subscripts: object) -> None:
    if not isinstance(subscripts, str):
        raise ArgumentError(f"subscripts is a {type(subscripts).__name__}; pass a string such as 'ij,jk->ik'")


@lru_cache(maxsize=1024)
def parse(subscripts: str, ndims: tuple[int, ...]) -> Subscripts:
    """The subscripts of operands with these numbers of axes, with ellipses and an implicit output spelt out."""
    text = subscripts.replace(" ", "")
    left, arrow, right = text.partition("->")
    terms = [_split(term, text) for term in left.split(",")]
    if len(terms) != len(ndims):
        raise ArgumentError(f"the subscripts {text!r} name {len(terms)} operand(s), but there are {len(ndims)}")

    counts = []  # of the axes that each operand's ellipsis stands for
    for number, ((head, dots, tail), ndim) in enumerate(zip(terms, ndims)):
        counts.append(ndim - len(head + tail))
        if counts[-1] < 0 or (counts[-1] and not dots):
            raise ArgumentError(
                f"operand {number} has {ndim} axes, but its subscripts {head + dots + tail!r} in {text!r} name "
                f"{len(head + tail)}; give each axis a letter, or let '...' stand for some"
            )
    unnamed = "".join(chr(_FIRST_UNNAMED + place) for place in range(max(counts)))
    inputs = tuple(head + unnamed[len(unnamed) - count :] + tail for (head, _, tail), count in zip(terms, counts))

    uses = Counter("".join(head + tail for head, _, tail in terms))
    if not arrow:
        return Subscripts(inputs, unnamed + "".join(sorted(index for index in uses if uses[index] == 1)), text)
    head, dots, tail = _split(right, text)
    for index, count in Counter(head + tail).items():
        if index not in uses:
            raise ArgumentError(f"the result of {text!r} has the index {index!r}, which no operand has")
        if count > 1:
            raise ArgumentError(f"the result of {text!r} has the index {index!r} more than once; name each once")
    if unnamed and not dots:
        raise ArgumentError(f"'...' in {text!r} stands for {len(unnamed)} axes, so the result needs '...' too")
    return Subscripts(inputs, head + unnamed + tail, text)


def _split(term: str, text: str) -> tuple[str, str, str]:
    """The letters before an ellipsis, the ellipsis if there is one, and the letters after it."""
    if not (match := _TERM.fullmatch(term)):
        raise ArgumentError(
            f"{term!r} in the subscripts {text!r} is not letters with at most one '...'; write them as in 'ij,jk->ik'"
        )
    return match[1], match[2] or "", match[3]


def index_extents(inputs: Sequence[str], shapes: Sequence[Shape], text: str) -> dict[str, int]:
    """The extent of each index. An extent of 1 broadcasts between operands, but not within one."""
    extents: dict[str, int] = {}
    for number, (term, shape) in enumerate(zip(inputs, shapes)):
        own: dict[str, int] = {}
        for index, extent in zip(term, shape):
            if own.setdefault(index, extent) != extent:
                raise ArgumentError(
                    f"{text!r} repeats the index {index!r} in operand {number} of shape {shape}, on axes of "
                    f"extents {own[index]} and {extent}; a diagonal needs equal ones"
                )
            if extents.get(index, 1) == 1:
                extents[index] = extent
            elif extent not in (1, extents[index]):
                name = f"the index {index!r}" if index.isascii() else "an axis of '...'"
                raise ArgumentError(
                    f"{text!r} does not fit the shapes {', '.join(map(str, shapes))}: {name} has extent "
                    f"{extents[index]}, but {extent} in operand {number}; they must be equal or 1"
                )
    return extents
