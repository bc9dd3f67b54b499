"""A program with each operation bound to a launch. Running it decides nothing."""

from collections.abc import Callable

import numpy as np

from distgemm.backends.protocols import Engine, Frame, Kernels, Launch, Transport
from distgemm.ir.buffers import KERNEL
from distgemm.ir.operations import Collective, CustomOperation, Exchange, Queue
from distgemm.ir.program import Instruction, Program

BindCustom = Callable[[CustomOperation, Queue], Launch]


class Executor:
    """Owns the kernels that its launches point to, but no operand and no workspace."""

    def __init__(
        self,
        program: Program,
        engine: Engine,
        kernels: Kernels,
        transport: Transport,
        bind_custom: BindCustom | None = None,
    ) -> None:
        self.program, self.engine, self.kernels, self.transport = program, engine, kernels, transport
        self.frame, self._bind_custom = Frame(), bind_custom
        self.launches: list[Launch] = []
        self.phases: list[str] = []  # of each launch
        awaited = {number for instruction in program.instructions for number in instruction.waits}
        for number, instruction in enumerate(program.instructions):
            for launch in self._bind(number, instruction, number in awaited):
                if launch:
                    self.launches.append(engine.annotate(instruction.phase, launch))
                    self.phases.append(instruction.phase)
        if kernels.buffer_bytes:
            program.reserve_bytes(KERNEL, kernels.buffer_bytes)
        self.workspace_bytes = program.workspace_bytes
        self._workspace: int | None = None
        self._host_buffers = [(name, each.nbytes) for name, each in program.buffers.items() if each.on_host]

    def _bind(self, number: int, instruction: Instruction, is_awaited: bool) -> list[Launch | None]:
        operation, queue = instruction.operation, instruction.queue
        launches = [self.engine.wait(earlier, queue) for earlier in instruction.waits]
        if isinstance(operation, Collective | Exchange):
            launches.append(self.transport.bind(operation, queue))
        elif isinstance(operation, CustomOperation):
            assert self._bind_custom
            launches.append(self._bind_custom(operation, queue))
        elif operation is not None:
            launches.append(self.kernels.bind(operation, queue, instruction.overlaps_comm))
        if is_awaited:
            launches.append(self.engine.signal(number, queue))
        return launches

    @property
    def peak_bytes(self) -> int:
        return self.workspace_bytes + self.kernels.transient_bytes

    def place_buffers(self, workspace: int) -> list[object]:
        """Points the frame at the workspace. Returns the host buffers, which last for one run."""
        addresses = self.frame.addresses
        if workspace != self._workspace:
            self._workspace = address = workspace
            for name, buffer in self.program.buffers.items():
                if not buffer.on_host:
                    addresses[name], address = address, address + buffer.nbytes
        if not self._host_buffers:
            return []
        buffers = {name: np.empty(nbytes, np.uint8) for name, nbytes in self._host_buffers}
        addresses.update((name, buffer.ctypes.data) for name, buffer in buffers.items())
        return list(buffers.values())
