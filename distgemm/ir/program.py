"""A rank's program: operations on queues, the waits between them, and the buffers that they name."""

from dataclasses import dataclass, field
from typing import NamedTuple

from distgemm.compiler.memory import Need
from distgemm.ir.operations import (
    Collective,
    Copy,
    Exchange,
    Operation,
    Queue,
    Ref,
    Transfer,
    accesses,
    aligned,
    received_bytes,
)
from distgemm.layout.indices import IndexSet, Region, intersect, lengths, volume
from distgemm.layout.view import Order, View
from distgemm.problem.elements import ElementType


class Instruction(NamedTuple):
    operation: Operation | None  # None marks the fork of the queues, or their join
    queue: Queue
    phase: str
    waits: tuple[int, ...] = ()  # earlier instructions on other queues
    overlaps_comm: bool = False  # a product that may run while a transfer does


@dataclass
class Program:
    rank: int
    instructions: list[Instruction] = field(default_factory=list)
    buffers: dict[str, int] = field(default_factory=dict)  # bytes of the engine's memory
    host_buffers: dict[str, int] = field(default_factory=dict)  # bytes of host memory beside a device
    need: Need = field(default_factory=Need)  # of the whole job, to be named if this program does not fit

    @property
    def workspace_bytes(self) -> int:
        return sum(self.buffers.values())

    @property
    def transfers(self) -> list[Transfer]:
        return [each.operation for each in self.instructions if isinstance(each.operation, Transfer)]

    @property
    def bytes_received(self) -> int:
        return sum(received_bytes(transfer, self.rank) for transfer in self.transfers)

    @property
    def collectives(self) -> list[str]:
        names = (each.kind if isinstance(each, Collective) else "send_recv" for each in self.transfers)
        return list(dict.fromkeys(names))

    def reserve(self, ref: Ref) -> Ref:
        """Grows the ref's buffer to hold it."""
        buffers = self.host_buffers if ref.on_host else self.buffers
        buffers[ref.buffer] = max(buffers.get(ref.buffer, 0), aligned(ref.view.span[1] * ref.type.size))
        return ref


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

    def scratch(
        self, name: str, type_: ElementType, region: Region, order: Order, offset: int = 0, on_host: bool = False
    ) -> LocalTile:
        ref = Ref(name, type_, View.dense(lengths(region), order, offset), on_host=on_host)
        return LocalTile(self.program.reserve(ref), region)

    def copy(self, source: LocalTile, dest: LocalTile, part: Region, queue: Queue = Queue.TRANSFER) -> None:
        if volume(part) and source != dest:
            (source_ref, source_indices), (dest_ref, dest_indices) = source.select(part), dest.select(part)
            self.emit(Copy(source_ref, dest_ref, source_indices, dest_indices), queue)


def add_waits(program: Program) -> None:
    """Makes each instruction wait for those on other queues whose data it reads or overwrites."""
    instructions = program.instructions
    fork = next((number for number, each in enumerate(instructions) if each.operation is None), None)
    if fork is None:
        return
    Zone = tuple[str, int]
    writers: dict[Zone, int] = {}
    readers: dict[Zone, dict[Queue, int]] = {}
    awaited: dict[tuple[Queue, Queue], int] = {}
    latest: dict[Queue, int] = {}
    for number in range(fork + 1, len(instructions)):
        operation, queue, *_ = instructions[number]
        assert operation is not None
        reads, writes = ({(ref.buffer, ref.zone) for ref in refs} for refs in accesses(operation))
        earlier = {fork, *(writers.get(zone, fork) for zone in reads | writes)}
        earlier.update(reader for zone in writes for reader in readers.pop(zone, {}).values())
        waits = []
        for other in sorted(earlier, reverse=True):
            pair = queue, instructions[other].queue
            if pair[1] is not queue and awaited.get(pair, -1) < other:
                awaited[pair] = other
                waits.append(other)
        for zone in reads:
            readers.setdefault(zone, {})[queue] = number
        writers.update(dict.fromkeys(writes, number))
        latest[queue] = number
        instructions[number] = instructions[number]._replace(waits=tuple(waits))
    others = tuple(number for queue, number in latest.items() if queue is not Queue.COMPUTE)
    instructions.append(Instruction(None, Queue.COMPUTE, "join", others))
