"""What the executor needs from an engine and from a transport."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from distgemm.backends.rules import Alignments, Rules
from distgemm.cluster.capabilities import TensorCoreCapabilities
from distgemm.cluster.machine import Machine
from distgemm.ir.buffers import KERNEL
from distgemm.ir.operations import Local, Queue, Transfer
from distgemm.problem.options import MatmulOptions
from distgemm.problem.precision import Precision
from distgemm.problem.refs import Ref

KERNEL_BUFFER = KERNEL.name  # the workspace that an engine's kernels share on the compute queue
SMS_FOR_TRANSFERS = 4  # a persistent kernel that counts on every SM would wait for those that a collective holds


class Outcome(NamedTuple):
    """What ran for a product whose kernel depends on the data."""

    kernel: str
    reason: str


class Frame:
    """What changes from one run of a program to the next."""

    __slots__ = ("addresses", "alpha", "beta", "gain", "outcomes", "signals", "streams")

    def __init__(self) -> None:
        self.addresses: dict[str, int] = {}
        self.alpha: complex = 1
        self.beta: complex = 0
        self.gain: complex = 1
        self.streams: dict[Queue, int] = {}
        self.signals: dict[int, Any] = {}
        self.outcomes: list[Outcome] = []  # of the latest run


Launch = Callable[[Frame], None]
WaitCheck = Callable[[float], None]  # is told how long a wait has lasted, and raises to end it


class KernelConfig(NamedTuple):
    """What an engine has to know about a plan to choose its kernels."""

    precision: Precision | None  # None if nothing is multiplied
    options: MatmulOptions
    alignments: Alignments
    workspace: int = 0  # the most that kernels may use for themselves
    limit: int = 0  # the most that planning may allocate
    residues: Precision | None = None  # of the int8 products that stand in for the problem's, if any do
    is_planned: bool = False  # the caller asked for a plan, so binding may take the time to compile for its shapes
    may_emulate: bool = False  # where that is priced faster, though the options do not ask for it

    @property
    def multiplied(self) -> Precision | None:
        """The precision of the products that reach the kernels. `precision` is that of the epilog."""
        return self.residues or self.precision


class Kernels(Protocol):
    """Resolves one plan's local operations, so that a call only has to launch them."""

    rules: Rules
    names: list[str]  # of the kernels that multiply
    notes: list[str]
    buffer_bytes: int  # the size of KERNEL_BUFFER
    transient_bytes: int  # allocated and freed while a kernel runs

    def bind(self, operation: Local, queue: Queue, overlaps_comm: bool = False) -> Launch: ...


class Memory(Protocol):
    address: int


class Engine(Protocol):
    """Allocates, copies and multiplies on one device."""

    name: str
    device: int | None
    identity: str  # equal on ranks that share the memory
    description: str
    machine: Machine
    capabilities: TensorCoreCapabilities
    default_kernel_workspace: int
    watch: WaitCheck | None
    workspace_bytes: int

    def kernels(self, config: KernelConfig) -> Kernels: ...

    def free_bytes(self) -> int:
        """The memory that could be had, less a reserve and apart from the workspace."""

    def reserve(self, nbytes: int) -> int:
        """The address of a workspace of at least this size."""

    def release(self) -> None: ...

    def borrow(self, nbytes: int) -> int:
        """The address of further memory for the compute queue, until the blocking run ends. 0 if none is free."""

    def stream_handle(self, stream: Any) -> int:
        """The `cudaStream_t` of a stream that the caller passed."""

    def wait_for_stream(self, stream: int) -> None: ...

    def enter(self) -> Any:
        """Makes the device current. The result goes to `leave`."""

    def leave(self, previous: Any) -> None: ...

    def begin(self, frame: Frame, streams: Sequence[int], has_host_operands: bool) -> None:
        """Orders a run, and its use of host memory beside a device, after the work on `streams`."""

    def end(self, frame: Frame, blocking: bool, operands: Any, nbytes: int) -> None:
        """`operands` stay alive until the work is done."""

    def put_captured_first(self, streams: list[int]) -> bool:
        """Whether one of the streams is being captured into a CUDA graph. That one then comes first."""

    def workspace_for_graph(self, nbytes: int) -> "Memory":
        """Memory that lasts as long as the result. It may be asked for during a capture."""

    def begin_captured(self, frame: Frame, stream: int) -> None:
        """`begin` for a run that is only recorded. It has no `end`."""

    def abandon(self) -> None:
        """Ends a run that has failed half way, so that nothing touches the operands afterwards."""

    def signal(self, number: int, queue: Queue) -> Launch | None: ...

    def wait(self, number: int, queue: Queue) -> Launch | None: ...

    def annotate(self, phase: str, launch: Launch) -> Launch:
        """The launch, inside a named range for a profiler."""

    def gather(self, ref: Ref, offsets: NDArray[Any], frame: Frame) -> NDArray[Any]:
        """The stored elements at a few offsets from the ref's first, after the run's work so far."""

    def download(self, array: NDArray[Any], address: int, frame: Frame) -> None:
        """Fills a dense host array from the engine's memory, after the run's work so far."""

    def upload(self, address: int, array: NDArray[Any], frame: Frame) -> None:
        """The reverse. The array may change as soon as this returns."""

    def synchronize(self) -> None: ...

    def close(self) -> None: ...


class Transport(Protocol):
    """Moves flat buffers between ranks."""

    name: str
    watch: WaitCheck | None  # to be called while the engine waits for queued transfers

    def connect(self, transfers: Sequence[Transfer]) -> None:
        """Collective: prepares whatever this rank's transfers need."""

    def bind(self, transfer: Transfer, queue: Queue) -> Launch: ...

    def keep_for_graphs(self, transfers: Sequence[Transfer]) -> None:
        """Notes that a CUDA graph may replay these transfers."""

    def close(self) -> None: ...
