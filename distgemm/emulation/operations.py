"""The operations that only emulated products and their guard use."""

from dataclasses import dataclass
from typing import NamedTuple

from distgemm.emulation.moduli import CrtBasis, Exactness, Pass
from distgemm.ir.operations import Accesses, CustomOperation
from distgemm.problem.elements import ElementType
from distgemm.problem.refs import PLAIN, EpilogTerms, Ref


@dataclass(frozen=True)
class RowStats(CustomOperation):
    """Adds the source's lines, which run along its last axis, to a round of the guard's sums.

    `table` has a field on its first axis, and then the source's axes but the last.
    """

    source: Ref
    table: Ref
    is_second: bool  # that round reads the first one's sums over whole lines

    def accesses(self) -> Accesses:
        return [self.source, self.table], [self.table]


@dataclass(frozen=True)
class RowScales(CustomOperation):
    """Writes the norm of each line of `k` values, and raises the figures of a `RangeStats` to the lines' own."""

    table: Ref  # both rounds' sums, by field and line
    norms: Ref  # dense
    ranges: Ref  # dense
    k: int

    def accesses(self) -> Accesses:
        return [self.table, self.ranges], [self.norms, self.ranges]


class Rounding(NamedTuple):
    """Where exact sums go once they are whole. The norms have the destination's shape."""

    dest: Ref
    a_norms: Ref
    b_norms: Ref


@dataclass(frozen=True)
class ExactMultiply(CustomOperation):
    """An emulated `Multiply`, until the legalizer makes it encodings, plain products and reconstructions.

    The norms have the shape of the result. With `planes` the sums stay exact, and there is no destination.
    """

    a: Ref
    b: Ref
    a_norms: Ref
    b_norms: Ref
    exactness: Exactness
    sums: ElementType
    dest: Ref | None = None
    epilog: EpilogTerms = PLAIN
    planes: tuple[Ref, ...] = ()
    accumulate: bool = False

    def accesses(self) -> Accesses:
        factors = self.a, self.b, self.a_norms, self.b_norms
        return [*factors, *self.epilog.refs.values()], [*filter(None, [self.dest]), *self.planes]


@dataclass(frozen=True)
class Encode(CustomOperation):
    """The residues of one part of the source's lines. The norms have the source's shape.

    The destination has a channel on its first axis. Its last may be longer than the source's, and is filled with zeros.
    """

    source: Ref
    norms: Ref
    dest: Ref
    width: int
    part: int
    basis: CrtBasis

    def accesses(self) -> Accesses:
        return [self.source, self.norms], [self.dest]


@dataclass(frozen=True)
class CrtReconstruct(CustomOperation):
    """The planes `addends`, plus the integers whose residues a pass has left in `channels`, as planes or rounded."""

    exactness: Exactness
    addends: tuple[Ref, ...]
    result: tuple[Ref, ...] | Rounding
    channels: Ref | None = None
    pass_: Pass | None = None

    @property
    def written(self) -> tuple[Ref, ...]:
        return self.result[:1] if isinstance(self.result, Rounding) else self.result

    def accesses(self) -> Accesses:
        norms = self.result[1:] if isinstance(self.result, Rounding) else ()
        return [*self.addends, *filter(None, [self.channels]), *norms], [*self.written]


Emulating = RowStats | RowScales | Encode | CrtReconstruct
