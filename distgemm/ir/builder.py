"""The means by which a lowering writes a rank's program."""

from typing import NamedTuple

from distgemm.ir.buffers import BufferId
from distgemm.ir.operations import Copy, Exchange, Operation, Queue
from distgemm.ir.program import Instruction, Program
from distgemm.layout.indices import IndexSet, Region, intersect, lengths, volume
from distgemm.layout.view import Order, View
from distgemm.problem.elements import ElementType
from distgemm.problem.refs import Ref


class LocalTile(NamedTuple):
    """A ref, and the region of the global array that its elements are."""

    ref: Ref
    region: Region

    def select(self, part: Region) -> tuple[Ref, Region | None]:
        """The ref narrowed to `part` as far as strides can, and the indices that do the rest."""
        positions = [held.positions(indices) for held, indices in zip(self.region, part)]
        starts = [each.first if each.is_interval else 0 for each in positions]
        shape = tuple(each.size if each.is_interval else n for each, n in zip(positions, self.ref.view.shape))
        gather_indices = tuple(IndexSet.span(0, each.size) if each.is_interval else each for each in positions)
        is_strided = all(each.is_interval for each in positions)
        return self.ref.seen_as(self.ref.view.window(starts, shape)), None if is_strided else gather_indices

    def view(self, part: Region) -> Ref | None:
        """`part` as a strided view, if all of it is here and lies so."""
        if intersect(self.region, part) != part:
            return None
        ref, gather_indices = self.select(part)
        return None if gather_indices else ref

    def flat(self, part: Region, type_: ElementType, order: Order) -> Ref | None:
        """`part` as a run that a transport can use as it lies."""
        ref = self.view(part)
        if not ref or ref.type is not type_ or ref.conjugated or ref.on_host or not ref.view.is_dense(order):
            return None
        return run_of(ref, ref.view.offset, ref.view.size)


def run_of(ref: Ref, offset: int, count: int) -> Ref:
    return ref.seen_as(View(offset, (count,), (1,)))


class Builder:
    """Collects one rank's operations. Without overlap they all go on one queue."""

    def __init__(self, rank: int, overlap: bool) -> None:
        self.rank, self.overlap = rank, overlap
        self.program = Program(rank)
        self.phase = ""
        self._forked = False

    def fork(self) -> None:
        """Everything so far precedes everything after, on whatever queue."""
        self._forked = self.overlap
        if self.overlap:
            self.program.instructions.append(Instruction(None, Queue.COMPUTE, "fork"))

    def emit(self, operation: Operation, queue: Queue) -> None:
        if not isinstance(operation, Exchange) or operation.sends or operation.receives:
            queue = queue if self._forked else Queue.COMPUTE
            self.program.instructions.append(Instruction(operation, queue, self.phase))

    def mark_overlapped(self, products: range) -> None:
        """Notes that the products at these places may run while a transfer does."""
        for number in products:
            self.program.instructions[number] = self.program.instructions[number]._replace(overlaps_comm=True)

    def scratch(
        self, buffer: BufferId, type_: ElementType, region: Region, order: Order, offset: int = 0, on_host: bool = False
    ) -> LocalTile:
        ref = Ref(buffer.name, type_, View.dense(lengths(region), order, offset), on_host=on_host)
        return LocalTile(self.program.reserve(buffer, ref), region)

    def copy(self, source: LocalTile, dest: LocalTile, part: Region, queue: Queue = Queue.TRANSFER) -> None:
        if volume(part) and source != dest:
            (source_ref, source_indices), (dest_ref, dest_indices) = source.select(part), dest.select(part)
            self.emit(Copy(source_ref, dest_ref, source_indices, dest_indices), queue)
