"""A rank's program: operations on queues, the waits between them, and the buffers that they name."""

from dataclasses import dataclass, field
from typing import NamedTuple

from distgemm.ir.buffers import Buffer, BufferId
from distgemm.ir.operations import Collective, Operation, Queue, Transfer, accesses, aligned, received_bytes
from distgemm.problem.refs import Ref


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
    buffers: dict[str, Buffer] = field(default_factory=dict)  # by name

    @property
    def workspace_bytes(self) -> int:
        """The peak in the engine's memory. No two buffers share a place."""
        return sum([buffer.nbytes for buffer in self.buffers.values() if not buffer.on_host])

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

    def reserve(self, buffer: BufferId, ref: Ref) -> Ref:
        """Grows the buffer to hold the ref."""
        self.reserve_bytes(buffer, ref.view.span[1] * ref.type.size, ref.on_host)
        return ref

    def reserve_bytes(self, buffer: BufferId, nbytes: int, on_host: bool = False) -> None:
        known = self.buffers.get(name := buffer.name)
        if known is None or known.nbytes < nbytes:
            self.buffers[name] = Buffer(buffer, aligned(nbytes), on_host)


def add_waits(program: Program) -> None:
    """Makes each instruction wait for those on other queues whose data it reads or overwrites."""
    instructions = program.instructions
    are_forks = [each.operation is None for each in instructions]
    if True not in are_forks:
        return
    fork = are_forks.index(True)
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
