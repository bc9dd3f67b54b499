"""One plan's local operations, resolved to launches on the GPU."""

from distgemm.backends.cuda.card import Card
from distgemm.backends.cuda.cublaslt.descriptors import Handle
from distgemm.backends.cuda.cublaslt.library import Library
from distgemm.backends.cuda.entries.base import Setup
from distgemm.backends.cuda.kernels.elementwise import bind_copy, bind_epilog
from distgemm.backends.cuda.staging import HostLink
from distgemm.backends.host import clearer
from distgemm.backends.kernel_list import GpuRules
from distgemm.backends.protocols import Engine, KernelConfig, Launch
from distgemm.backends.rules import Rules
from distgemm.ir.operations import Copy, Local, Multiply, Queue

_LEAST_WORKSPACE = 1 << 20


class CudaKernels:
    """The GPU's `Kernels`. Its rules are those of a dry run, with cuBLASLt itself at hand."""

    transient_bytes = 0

    def __init__(self, engine: Engine, card: Card, handle: Handle, link: HostLink, config: KernelConfig) -> None:
        self._card, self._link, self._config = card, link, config
        self.names: list[str] = []
        self.notes: list[str] = []
        self.buffer_bytes = 0
        if precision := config.multiplied:
            library = Library(card.spec, handle, config, self.notes)
            self._rules = GpuRules(Setup(card.spec, precision, config, library, engine), self.notes)
            self.rules: Rules = self._rules

    def bind(self, operation: Local, queue: Queue, overlaps_comm: bool = False) -> Launch:
        if isinstance(operation, Multiply):
            entry = self._rules.pick(operation)
            assert entry is not None
            self.names.append(entry.name)
            launch = entry.bind(operation, self._card, overlaps_comm)
            self.transient_bytes = max(self.transient_bytes, entry.borrowed_bytes(operation))
            if needed := entry.workspace_bytes(operation):
                # Growing the workspace waits for the device, so a loop of new shapes should do so in few steps.
                rounded = min(1 << (needed - 1 | _LEAST_WORKSPACE - 1).bit_length(), self._config.workspace)
                self.buffer_bytes = max(self.buffer_bytes, needed, rounded)
            return launch
        if isinstance(operation, Copy):
            if operation.source.on_host or operation.dest.on_host:
                return self._link.bind(operation, queue)
            return bind_copy(operation, queue, self._card)
        if operation.dest.on_host:
            return clearer(operation.dest)
        return bind_epilog(operation, self._config.precision, queue, self._card)
