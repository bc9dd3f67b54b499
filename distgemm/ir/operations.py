"""The plain operations of a rank's program. Engines and transports run them and decide nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import NamedTuple

from distgemm.layout.indices import IndexSet, Region
from distgemm.layout.triangle import Staircase
from distgemm.layout.view import View
from distgemm.problem.options import ComputeType
from distgemm.problem.refs import PLAIN, EpilogTerms, Ref
from distgemm.quantities import round_up

BUFFER_ALIGNMENT = 256  # of every workspace buffer, and the most that any kernel asks for


def aligned(nbytes: int) -> int:
    return round_up(nbytes, BUFFER_ALIGNMENT)


class Queue(StrEnum):
    COMPUTE = auto()  # the caller's stream
    TRANSFER = auto()
    UPLOAD = auto()
    DOWNLOAD = auto()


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
class Contract(Multiply):
    """A `Multiply` with any number of axes in the place of k, until the legalizer makes it copies and plain ones."""

    b_is_one: bool = False  # B is the number 1, so a contraction that sums nothing is a copy

    @property
    def extents(self) -> tuple[int, ...]:
        """The result's axes, then the summed ones."""
        return (*self.dest.view.shape, *self.a.view.shape[len(self.dest.view.shape) - 1 :])

    def with_views(self, a: View, b: View, results: Sequence[View]) -> "Contract":
        plain = super().with_views(a, b, results)
        return Contract(plain.a, plain.b, plain.dest, plain.epilog, self.accumulate, self.b_is_one)


@dataclass(frozen=True)
class MultiplyTriangle(Multiply):
    """A `Multiply` of which only a triangle is wanted, until the legalizer makes it plain ones and copies."""

    staircase: Staircase = field(kw_only=True)
    is_masked: bool = field(kw_only=True)  # the rest of the destination keeps its bytes, or else may get any

    @staticmethod
    def of(product: Multiply, staircase: Staircase, is_masked: bool) -> "MultiplyTriangle":
        parts = product.a, product.b, product.dest, product.epilog, product.accumulate
        return MultiplyTriangle(*parts, staircase=staircase, is_masked=is_masked)


@dataclass(frozen=True)
class MultiplyGram(Multiply):
    """A `Multiply` whose B is A transposed, in the same memory, and whose result is its own mirror image."""


class BlockScale(NamedTuple):
    """A factor's scales, by block of lines and block of k. A line is a row of A or a column of B."""

    ref: Ref
    side: int  # the lines in a block
    lines: IndexSet  # the factor's, within the whole product


@dataclass(frozen=True)
class MultiplyScaled(Multiply):
    """A `Multiply` of fp8 factors whose blocks have scales."""

    scales: tuple[BlockScale, BlockScale] = field(kw_only=True)
    terms: IndexSet = field(kw_only=True)  # within the whole product

    @staticmethod
    def of(product: Multiply, scales: tuple[BlockScale, BlockScale], terms: IndexSet) -> "MultiplyScaled":
        parts = product.a, product.b, product.dest, product.epilog, product.accumulate
        return MultiplyScaled(*parts, scales=scales, terms=terms)


Accesses = tuple[list[Ref], list[Ref]]  # the refs that an operation reads, and those that it writes


class CustomOperation(ABC):
    """A local operation that a problem's method adds, and binds to kernels of its own."""

    @abstractmethod
    def accesses(self) -> Accesses: ...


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
Local = Copy | ApplyEpilog | Multiply
Operation = Local | CustomOperation | Transfer


def accesses(operation: Operation) -> Accesses:
    match operation:
        case Copy():
            return [operation.source], [operation.dest]
        case ApplyEpilog():
            sums = [operation.sums] if operation.sums else []
            return [*sums, *operation.epilog.refs.values()], [operation.dest]
        case Multiply():
            scales = [each.ref for each in operation.scales] if isinstance(operation, MultiplyScaled) else []
            return [operation.a, operation.b, *scales, *operation.epilog.refs.values()], [operation.dest]
        case CustomOperation():
            return operation.accesses()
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
