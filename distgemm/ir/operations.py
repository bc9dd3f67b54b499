"""The plain operations of a rank's program. Engines and transports run them and decide nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import NamedTuple

from distgemm.emulation.moduli import CrtBasis, Exactness, Pass
from distgemm.layout.indices import Region
from distgemm.layout.view import View
from distgemm.problem.elements import ElementType
from distgemm.problem.options import ComputeType
from distgemm.quantities import round_up

EPILOG_OPERANDS = ("c", "bias", "a_scale", "b_scale", "d_scale")
BUFFER_ALIGNMENT = 256  # of every workspace buffer, and the most that any kernel asks for


def aligned(nbytes: int) -> int:
    return round_up(nbytes, BUFFER_ALIGNMENT)


class Queue(StrEnum):
    COMPUTE = auto()  # the caller's stream
    TRANSFER = auto()
    UPLOAD = auto()
    DOWNLOAD = auto()


class Ref(NamedTuple):
    """A typed view of a named buffer: one of the caller's arrays, or workspace."""

    buffer: str
    type: ElementType
    view: View
    conjugated: bool = False  # the values are the conjugates of what is stored
    on_host: bool = False  # in host memory while the engine computes elsewhere
    zone: int = 0  # refs into different zones of a buffer never share an element

    def seen_as(self, view: View) -> "Ref":
        return Ref(self.buffer, self.type, view, self.conjugated, self.on_host, self.zone)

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

    @property
    def refs(self) -> dict[str, Ref]:
        return {name: ref for name in EPILOG_OPERANDS if (ref := getattr(self, name))}

    def with_refs(self, refs: dict[str, Ref]) -> "EpilogTerms":
        return replace(self, **refs) if refs else self  # type: ignore[arg-type]


PLAIN = EpilogTerms()


@dataclass(frozen=True)
class Copy:
    """dest[dest_indices] = source[source_indices], converted. Without indices, the whole view.

    Between host and device nothing is converted, and the device's side is dense and has no indices.
    """

    source: Ref
    dest: Ref
    source_indices: Region | None = None
    dest_indices: Region | None = None
    rounding: ComputeType | None = None  # also drop the digits that this fast mode does not read


@dataclass(frozen=True)
class ApplyEpilog:
    """destination = epilog(sums), or destination += sums.

    Missing sums are zero, so a plain ApplyEpilog without them clears its destination.
    """

    sums: Ref | None
    dest: Ref
    epilog: EpilogTerms = PLAIN
    accumulate: bool = False
    parts: int = 1  # the sums are the total of this many arrays like `sums`,
    part_stride: int = 0  # which lie this many elements apart


@dataclass(frozen=True)
class Multiply:
    """destination = epilog(a · b), or destination += a · b. All views have the same batch axes, and none is empty."""

    a: Ref
    b: Ref
    dest: Ref
    epilog: EpilogTerms = PLAIN
    accumulate: bool = False

    @property
    def extents(self) -> tuple[int, ...]:
        """The batch axes, then m, n and k."""
        return (*self.dest.view.shape, self.a.view.shape[-1])

    @property
    def results(self) -> list[Ref]:
        """The destination, then the refs that have its shape."""
        return [self.dest, *self.epilog.refs.values()]

    def with_views(self, a: View, b: View, results: Sequence[View]) -> "Multiply":
        dest, *others = (ref.seen_as(view) for ref, view in zip(self.results, results, strict=True))
        epilog = self.epilog.with_refs(dict(zip(self.epilog.refs, others)))
        return Multiply(self.a.seen_as(a), self.b.seen_as(b), dest, epilog, self.accumulate)


@dataclass(frozen=True)
class RowStats:
    """Adds the source's lines, which run along its last axis, to a round of the guard's sums.

    `table` has a field on its first axis, and then the source's axes but the last.
    """

    source: Ref
    table: Ref
    is_second: bool  # that round reads the first one's sums over whole lines


@dataclass(frozen=True)
class RowScales:
    """Writes the norm of each line of `k` values, and raises the five figures of a `Spread` to the lines' own."""

    table: Ref  # both rounds' sums, by field and line
    norms: Ref  # dense
    spread: Ref  # dense
    k: int


class Rounding(NamedTuple):
    """Where exact sums go once they are whole. The norms have the destination's shape."""

    dest: Ref
    a_norms: Ref
    b_norms: Ref


@dataclass(frozen=True)
class ExactMultiply:
    """An emulated `Multiply`, until the legalizer makes it encodings, plain products and rebuildings.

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


@dataclass(frozen=True)
class Encode:
    """The residues of one part of the source's lines. The norms have the source's shape.

    The destination has a channel on its first axis. Its last may be longer than the source's, and is filled with zeros.
    """

    source: Ref
    norms: Ref
    dest: Ref
    width: int
    part: int
    code: CrtBasis


@dataclass(frozen=True)
class CrtReconstruct:
    """The planes `addends`, plus the integers whose residues a pass has left in `channels`, as planes or rounded."""

    exactness: Exactness
    addends: tuple[Ref, ...]
    result: tuple[Ref, ...] | Rounding
    channels: Ref | None = None
    pass_: Pass | None = None

    @property
    def written(self) -> tuple[Ref, ...]:
        return self.result[:1] if isinstance(self.result, Rounding) else self.result


@dataclass(frozen=True)
class Collective:
    """One of NCCL's five collectives on flat runs of elements, in place where NCCL allows it."""

    kind: str  # all_gather, reduce_scatter, all_reduce, broadcast or reduce
    members: tuple[int, ...]
    send: Ref | None  # None away from a broadcast's root
    receive: Ref | None  # None on a broadcast's root and away from a reduce's
    root: int = 0  # an index into members


@dataclass(frozen=True)
class Exchange:
    """Sends and receives that proceed together, with at most one of each for a peer."""

    sends: tuple[tuple[int, Ref], ...]
    receives: tuple[tuple[int, Ref], ...]


Transfer = Collective | Exchange
Emulating = RowStats | RowScales | Encode | CrtReconstruct
Local = Copy | ApplyEpilog | Multiply | Emulating
Operation = Local | ExactMultiply | Transfer


def accesses(operation: Operation) -> tuple[list[Ref], list[Ref]]:
    """The refs that an operation reads, and those that it writes."""
    match operation:
        case Copy():
            return [operation.source], [operation.dest]
        case ApplyEpilog():
            sums = [operation.sums] if operation.sums else []
            return [*sums, *operation.epilog.refs.values()], [operation.dest]
        case Multiply():
            return [operation.a, operation.b, *operation.epilog.refs.values()], [operation.dest]
        case RowStats():
            return [operation.source, operation.table], [operation.table]
        case RowScales():
            return [operation.table, operation.spread], [operation.norms, operation.spread]
        case ExactMultiply():
            factors = operation.a, operation.b, operation.a_norms, operation.b_norms
            return [*factors, *operation.epilog.refs.values()], [*filter(None, [operation.dest]), *operation.planes]
        case Encode():
            return [operation.source, operation.norms], [operation.dest]
        case CrtReconstruct():
            norms = operation.result[1:] if isinstance(operation.result, Rounding) else ()
            return [*operation.addends, *filter(None, [operation.channels]), *norms], [*operation.written]
        case Collective():
            return [operation.send] if operation.send else [], [operation.receive] if operation.receive else []
        case Exchange():
            return [ref for _, ref in operation.sends], [ref for _, ref in operation.receives]


def received_elements(kind: str, members: int, piece: int, is_root: bool) -> int:
    """What one member receives, by the textbook count. `piece` is the smaller of the two buffers."""
    if kind in ("all_gather", "reduce_scatter"):
        return (members - 1) * piece
    if kind == "all_reduce":
        return 2 * (members - 1) * piece // members
    return piece if is_root == (kind == "reduce") else 0


def received_bytes(transfer: Transfer, rank: int) -> int:
    if isinstance(transfer, Exchange):
        return sum(ref.nbytes for _, ref in transfer.receives)
    piece = min((ref for ref in (transfer.send, transfer.receive) if ref), key=lambda ref: ref.nbytes)
    is_root = transfer.members[transfer.root] == rank
    return received_elements(transfer.kind, len(transfer.members), piece.view.size, is_root) * piece.type.size
