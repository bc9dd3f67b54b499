"""A program with its operations resolved. Running it decides nothing."""

from itertools import accumulate, groupby

import numpy as np

from distgemm.backends.protocols import KERNEL_BUFFER, Engine, Frame, Kernels, Launch, Transport
from distgemm.emulation.operations import ExactMultiply
from distgemm.ir.operations import Transfer, aligned
from distgemm.ir.program import Instruction, Program


class Executor:
    def __init__(self, program: Program, engine: Engine, kernels: Kernels, transport: Transport) -> None:
        self.frame = Frame()
        awaited = {number for instruction in program.instructions for number in instruction.waits}

        def resolve(number: int, instruction: Instruction) -> list[Launch]:
            operation, queue = instruction.operation, instruction.queue
            launches = [engine.wait(earlier, queue) for earlier in instruction.waits]
            if isinstance(operation, Transfer):
                launches.append(transport.bind(operation, queue))
            elif operation is not None:
                assert not isinstance(operation, ExactMultiply)
                launches.append(kernels.bind(operation, queue, instruction.overlaps_comm))
            if number in awaited:
                launches.append(engine.signal(number, queue))
            return [launch for launch in launches if launch]

        self.launches: list[Launch] = []
        self.phases: list[str] = []  # of each launch
        for phase, numbered in groupby(enumerate(program.instructions), lambda each: each[1].phase):
            self.launches += engine.annotate(phase, [launch for each in numbered for launch in resolve(*each)])
            self.phases += [phase] * (len(self.launches) - len(self.phases))

        sizes = {**program.buffers, KERNEL_BUFFER: aligned(kernels.buffer_bytes)}
        self.workspace_bytes = sum(sizes.values())
        self._offsets = dict(zip(sizes, accumulate(sizes.values(), initial=0)))
        self._workspace: int | None = None
        self._host_sizes = program.host_buffers
        self.has_buffers = bool(self.workspace_bytes or self._host_sizes)

    def place_buffers(self, workspace: int) -> list[object]:
        """Points the frame at the workspace. Returns the host buffers, which last for one run."""
        if workspace != self._workspace:
            self._workspace = workspace
            self.frame.addresses.update((name, workspace + offset) for name, offset in self._offsets.items())
        if not self._host_sizes:
            return []
        buffers = {name: np.empty(size, np.uint8) for name, size in self._host_sizes.items()}
        self.frame.addresses.update((name, buffer.ctypes.data) for name, buffer in buffers.items())
        return list(buffers.values())
