"""Typed views of named buffers, and the terms of an epilog. Problems and programs are both made of them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from distgemm.layout.view import View
from distgemm.problem.elements import ElementType

EPILOG_OPERANDS = ("c", "bias", "a_scale", "b_scale", "d_scale")


class Ref(NamedTuple):
    """A typed view of a named buffer: one of the caller's arrays, or workspace."""

    buffer: str
    type: ElementType
    view: View
    conjugated: bool = False  # the values are the conjugates of what is stored
    on_host: bool = False  # in host memory while the engine computes elsewhere
    zone: int = 0  # refs into different zones of a buffer never share an element
    is_packed: bool = False  # a copy that the legalizer made as the kernels asked for it

    def seen_as(self, view: View) -> "Ref":
        return Ref(self.buffer, self.type, view, self.conjugated, self.on_host, self.zone, self.is_packed)

    @property
    def byte_offset(self) -> int:
        return self.view.offset * self.type.size

    @property
    def nbytes(self) -> int:
        return self.view.size * self.type.size


@dataclass(frozen=True)
class EpilogTerms:
    """gain · d_scale · activation(alpha · a_scale · b_scale · sums + beta · c + bias).

    Alpha, beta and gain are the scalars of the call. Every ref has the destination's shape.
    """

    scaled: bool = False  # whether alpha may differ from 1
    gained: bool = False  # whether gain may differ from 1
    activation: str | None = None  # "relu" or "gelu"
    c: Ref | None = None
    bias: Ref | None = None
    a_scale: Ref | None = None
    b_scale: Ref | None = None
    d_scale: Ref | None = None

    @cached_property
    def refs(self) -> dict[str, Ref]:
        return {name: ref for name in EPILOG_OPERANDS if (ref := getattr(self, name))}

    def with_refs(self, refs: dict[str, Ref]) -> "EpilogTerms":
        return replace(self, **refs) if refs else self  # type: ignore[arg-type]


PLAIN = EpilogTerms()
